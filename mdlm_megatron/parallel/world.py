"""Joins the job and builds Megatron's process groups: gloo on a CPU, NCCL on a GPU."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from mdlm_megatron.config.schema import ParallelConfig
from mdlm_megatron.errors import UserError
from mdlm_megatron.parallel.cpu import adapt_megatron_to_cpu, keep_freed_memory
from mdlm_megatron.parallel.job import Device, Member


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    layout: ParallelConfig
    groups: ProcessGroupCollection

    @property
    def dp_rank(self) -> int:
        return int(self.groups.dp.rank())

    @property
    def dp_size(self) -> int:
        return int(self.groups.dp.size())

    @property
    def sequence_parallel(self) -> bool:
        return self.layout.sequence and self.layout.tp > 1

    def use_device(self) -> None:
        """For new threads, which would otherwise open a context on GPU 0."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def sum_over_replicas(self, values: Tensor) -> Tensor:
        """On every rank, the sum over DP of what the last pipeline stage passes. Others pass the shape."""
        speaks = self.groups.tp.rank() == 0 and self.groups.pp.rank() == self.layout.pp - 1
        total = values.to(self.device, copy=True) if speaks else torch.zeros_like(values, device=self.device)
        dist.all_reduce(total)
        return total

    def gather(self, value: Any) -> list[Any]:
        """Every rank's small Python value, on every rank."""
        values = [None] * self.size
        dist.all_gather_object(values, value)
        return values


@contextlib.contextmanager
def join(member: Member, layout: ParallelConfig, device_type: Device) -> Iterator[World]:
    if device_type == "cuda":
        device = _own_gpu(member)
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")
        adapt_megatron_to_cpu()
        keep_freed_memory()
    dist.init_process_group(
        "nccl" if device_type == "cuda" else "gloo",
        init_method=member.rendezvous,
        rank=member.rank,
        world_size=member.size,
        timeout=timedelta(minutes=layout.timeout_minutes),
    )
    try:
        yield arrange(layout, device)
    except BaseException:
        # With other ranks about, tearing down could block, or make them fail before our error is out.
        if member.size == 1:
            _disband()
        raise
    dist.barrier()
    _disband()


def _disband() -> None:
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()


def arrange(layout: ParallelConfig, device: torch.device) -> World:
    """Lays the ranks of an initialised torch.distributed out as TP x PP x DP."""
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        layout.tp,
        layout.pp,
        layout.interleave if layout.interleave > 1 else None,
        distributed_timeout_minutes=layout.timeout_minutes,
        create_gloo_process_groups=False,
    )
    # Nothing draws from these generators, but sequence parallelism and recomputation expect them.
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    return World(dist.get_rank(), dist.get_world_size(), device, layout, groups)


def _own_gpu(member: Member) -> torch.device:
    gpus = torch.cuda.device_count()
    if gpus == 1:  # as under `srun --gpus-per-task=1`
        return torch.device("cuda", 0)
    if member.local_rank >= gpus:
        raise UserError(f"local rank {member.local_rank} has no GPU; start at most {gpus} ranks per node")
    return torch.device("cuda", member.local_rank)
