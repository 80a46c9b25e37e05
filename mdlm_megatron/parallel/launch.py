"""Runs a function on every rank: in this process, in local ones that it starts, or in an outer job."""

import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NoReturn

from mdlm_megatron.errors import RunError, UserError
from mdlm_megatron.parallel.job import Device, Member, outer_member

_PRELOAD = "mdlm_megatron.parallel.preload"


@dataclass(frozen=True)
class _Failure:
    time: float
    error: UserError | RunError


def launch[T](work: Callable[..., T], size: int, device: Device, *arguments: Any) -> T:
    """Calls `work(member, *arguments)` on `size` ranks; returns the result of rank 0, or of this rank."""
    if member := outer_member():
        return _join(work, member, arguments)
    with tempfile.TemporaryDirectory(prefix="mdlm-") as folder:
        # A file needs no free port, so jobs that start together can't collide.
        rendezvous = f"file://{Path(folder, 'rendezvous')}"
        if size == 1:
            return _call(work, Member(0, 1, 0, rendezvous), arguments)
        return _supervise(work, [Member(rank, size, rank, rendezvous) for rank in range(size)], device, arguments)


def _call[T](work: Callable[..., T], member: Member, arguments: tuple[Any, ...]) -> T:
    importlib.import_module(_PRELOAD)
    return work(member, *arguments)


def _join[T](work: Callable[..., T], member: Member, arguments: tuple[Any, ...]) -> T:
    try:
        return _call(work, member, arguments)
    except Exception as error:
        known = _as_known(error, member.rank)
        print(f"mdlm: {known}", file=sys.stderr)
        _leave(2 if isinstance(known, UserError) else 1)


def _as_known(error: BaseException, rank: int) -> UserError | RunError:
    if isinstance(error, UserError | RunError):
        return error
    return RunError(f"rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")


def _leave(status: int) -> NoReturn:
    """Skips the interpreter's shutdown, which can wait for ever on a collective that no one will join."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _supervise(work: Callable[..., Any], members: list[Member], device: Device, arguments: tuple[Any, ...]) -> Any:
    # Ranks forked from one server share its import of Megatron. CUDA does not survive a fork.
    context: Any = multiprocessing.get_context("forkserver" if device == "cpu" else "spawn")
    context.set_forkserver_preload([_PRELOAD])
    ranks: dict[Connection, tuple[int, BaseProcess]] = {}
    try:
        for member in members:
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=_rank_main, args=(sender, member, work, arguments))
            process.start()
            sender.close()
            ranks[receiver] = member.rank, process
        results = _collect(ranks)
        for _, process in ranks.values():
            process.join(timeout=30)
        return results[0]
    finally:
        for _, process in ranks.values():
            process.kill()
        for receiver, (_, process) in ranks.items():
            process.join()
            receiver.close()


def _collect(ranks: dict[Connection, tuple[int, BaseProcess]]) -> dict[int, Any]:
    results: dict[int, Any] = {}
    while len(results) < len(ranks):
        pending = [receiver for receiver, (rank, _) in ranks.items() if rank not in results]
        ready = wait(pending)
        for receiver in pending:
            if receiver in ready:
                rank, process = ranks[receiver]
                results[rank] = _receive(receiver, rank, process)
        # The others soon fail too, on a lost connection; the first failure is the cause.
        if failures := [result for result in results.values() if isinstance(result, _Failure)]:
            raise min(failures, key=lambda failure: failure.time).error
    return results


def _receive(receiver: Connection, rank: int, process: BaseProcess) -> Any:
    try:
        return receiver.recv()
    except EOFError:
        process.join()
        code = process.exitcode or 0
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        hint = " (as happens when memory runs out)" if code == -signal.SIGKILL else ""
        return _Failure(-1, RunError(f"rank {rank} {how}{hint}"))


def _rank_main(sender: Connection, member: Member, work: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the launcher's to handle
    threading.Thread(target=_die_with_launcher, daemon=True).start()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    if "OMP_NUM_THREADS" not in os.environ:
        import torch

        torch.set_num_threads(max(torch.get_num_threads() // member.size, 1))
    try:
        result = _call(work, member, arguments)
        sender.send(result if member.rank == 0 else None)
    except BaseException as error:
        sender.send(_Failure(time.monotonic(), _as_known(error, member.rank)))
        _leave(1)


def _die_with_launcher() -> None:
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    launcher.join()
    os._exit(1)
