"""Takes checkpoints out of a run: for good when they are old, and to one side when they are damaged or rolled back."""

import shutil
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from mdlm_megatron.checkpoint.folder import damage, step_folders
from mdlm_megatron.config.schema import CheckpointConfig


def expired(steps: Iterable[int], config: CheckpointConfig) -> list[int]:
    older = sorted(steps, reverse=True)[config.keep_last :] if config.keep_last else []
    return [step for step in older if not config.keep_every or step % config.keep_every]


def prune(run_dir: Path, config: CheckpointConfig) -> None:
    """A damaged checkpoint is not one of the last `keep_last`, so it never pushes a good one out."""
    folders = step_folders(run_dir) if config.keep_last else {}
    whole: list[int] = []
    for step, folder in folders.items():
        if len(whole) >= (config.keep_last or 0) or not damage(folder, alone=True):
            whole.append(step)
    for step in expired(whole, config):
        # Under a save's temporary name, so that half a checkpoint is never found, and the next save clears it.
        shutil.rmtree(folders[step].rename(folders[step].with_name(f".step-{step:08d}-old.partial")))


def set_aside(run_dir: Path, reason: str) -> Path:
    """A new folder for what the run no longer continues from."""
    folder = next(path for number in count(1) if not (path := run_dir / "set-aside" / f"{reason}-{number}").exists())
    folder.mkdir(parents=True)
    return folder
