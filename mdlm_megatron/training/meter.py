"""Speed, memory and waiting since the last logged step."""

import contextlib
import resource
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist

from mdlm_megatron.parallel.world import World
from mdlm_megatron.training.task import Figures, Task

# Dense bf16, from NVIDIA's data sheets. The first name that the device's contains counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def peak_tflops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((peak for known, peak in _PEAK_TFLOPS.items() if known in name), None)


class Meter:
    def __init__(self, world: World, task: Task, peak: float | None) -> None:
        self._world, self._task, self._peak = world, task, peak or peak_tflops(world.device)
        self._since, self._steps, self._waited, self._paused = time.perf_counter(), 0, 0.0, 0.0

    def count_step(self) -> None:
        self._steps += 1

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._paused += time.perf_counter() - started

    def read(self) -> Figures:
        """A collective. Memory and waiting are those of the worst rank."""
        world, task, now = self._world, self._task, time.perf_counter()
        if world.device.type == "cuda":
            memory = torch.cuda.max_memory_allocated()
        else:
            memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        worst = torch.tensor([memory, task.waited_s - self._waited], dtype=torch.float64, device=world.device)
        dist.all_reduce(worst, dist.ReduceOp.MAX)
        memory, waited = worst.tolist()
        steps_per_s = self._steps / (now - self._since - self._paused)
        figures: Figures = {
            "tokens_per_s": task.tokens_per_step * steps_per_s,
            "data_wait_s": waited / self._steps,
            "paused_s": self._paused,
            "memory_gb": memory / 1e9,
            "world_size": world.size,
        }
        if task.flops_per_step:
            tflops = task.flops_per_step * steps_per_s / world.size / 1e12
            figures |= {"tflops_per_rank": tflops} | ({"mfu": tflops / self._peak} if self._peak else {})
        self._since, self._steps, self._waited, self._paused = now, 0, task.waited_s, 0.0
        return figures
