"""A trace of one step, for Perfetto or chrome://tracing."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from mdlm_megatron.parallel.world import World


@contextlib.contextmanager
def traced(run_dir: Path, step: int, world: World) -> Iterator[None]:
    """On the first rank of each pipeline stage."""
    if world.dp_rank or world.groups.tp.rank():
        yield
        return
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (world.device.type == "cuda")]
    with profile(activities=activities, record_shapes=True) as profiler:
        yield
    (run_dir / "profiles").mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(run_dir / "profiles" / f"step-{step:08d}-rank-{world.rank}.json.gz"))
