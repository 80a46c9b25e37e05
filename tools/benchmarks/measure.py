"""Times contenders in turn, and holds what was found."""

import contextlib
import ctypes
import re
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

Work = Callable[[], object]


@dataclass(frozen=True)
class Measurement:
    """`peak_mb` is above what was held before the run."""

    times_s: list[float]
    peak_mb: float | None = None

    @property
    def median_s(self) -> float:
        return statistics.median(self.times_s)


@dataclass(frozen=True)
class Figure:
    """`spread` is the lowest and the highest of single rounds."""

    name: str
    value: float
    spread: tuple[float, float] | None = None
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool | None:
        if self.at_least is not None:
            return self.value >= self.at_least
        return None if self.at_most is None else self.value <= self.at_most


@dataclass(frozen=True)
class Comparison:
    title: str
    results: Mapping[str, Measurement]
    figures: list[Figure] = field(default_factory=list)


def time_ratio(
    name: str, above: Measurement, below: Measurement, *, at_least: float | None = None, at_most: float | None = None
) -> Figure:
    """The median over rounds, so that a machine whose speed drifts favours neither."""
    ratios = [a / b for a, b in zip(above.times_s, below.times_s, strict=True)]
    return Figure(name, statistics.median(ratios), (min(ratios), max(ratios)), at_least, at_most)


def memory_ratio(name: str, above: Measurement, below: Measurement, *, at_most: float | None = None) -> Figure:
    return Figure(name, (above.peak_mb or 0) / max(below.peak_mb or 0, 1e-3), at_most=at_most)


def compare(
    works: Mapping[str, Work],
    device: torch.device,
    repeats: int,
    warm_ups: int = 1,
    around: Callable[[str], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> tuple[dict[str, Measurement], dict[str, Any]]:
    """Also returns what each gave first. `around(name)` is entered outside the time and the memory."""
    times: dict[str, list[float]] = {name: [] for name in works}
    peaks: dict[str, list[float]] = {name: [] for name in works}
    outputs: dict[str, Any] = {}
    for _ in range(warm_ups + repeats):
        for name, work in works.items():
            with around(name):
                before = _reset_peak(device)
                start = now(device)
                outputs.setdefault(name, work())
                times[name].append(now(device) - start)
                peaks[name].append(_peak(device) - before)
    return {name: Measurement(times[name][warm_ups:], max(peaks[name][warm_ups:]) / 1e6) for name in works}, outputs


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _reset_peak(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        # Freed pages that the allocator kept would hide what the next run needs.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return _peak(device)


def _peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
