"""What the benchmarks share: runs interleaved in one process, and their table."""

import argparse
import ctypes
import json
import platform
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

Work = Callable[[], object]


@dataclass(frozen=True)
class Measurement:
    median_s: float
    fastest_s: float
    slowest_s: float
    peak_mb: float


def compare(
    works: dict[str, Work], device: torch.device, repeats: int, warm_up: bool = True
) -> tuple[dict[str, Measurement], list[Any]]:
    """Also returns what each gave last. Memory is the peak above what was held before the run."""
    times: dict[str, list[float]] = {name: [] for name in works}
    peaks: dict[str, list[float]] = {name: [] for name in works}
    outputs = {}
    for _ in range(repeats + warm_up):
        for name, work in works.items():
            before = _reset_peak(device)
            start = time.perf_counter()
            outputs[name] = work()
            peaks[name].append(_peak(device) - before)
            times[name].append(time.perf_counter() - start)
    kept = slice(int(warm_up), None)
    return {
        name: Measurement(statistics.median(took[kept]), min(took[kept]), max(took[kept]), max(peaks[name][kept]) / 1e6)
        for name, took in times.items()
    }, list(outputs.values())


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
        torch.cuda.synchronize()
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def report(title: str, results: dict[str, Measurement], device: torch.device, as_json: bool) -> None:
    """The first result is the baseline."""
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else f"{cpu[0]}, {torch.get_num_threads()} threads"
    versions = {name: version(name) for name in ("torch", "megatron-core")}
    baseline = next(iter(results.values()))
    rows: dict[str, dict[str, Any]] = {
        name: asdict(m) | {"speed": baseline.median_s / m.median_s, "memory": m.peak_mb / max(baseline.peak_mb, 1e-3)}
        for name, m in results.items()
    }
    if as_json:
        print(json.dumps({"benchmark": title, "hardware": hardware, "versions": versions, "results": rows}))
        return
    print(f"\n{title}\n{hardware}; {', '.join(map(' '.join, versions.items()))}")
    for name, row in rows.items():
        print(
            "  {name:<34} {median_s:9.4f} s ({fastest_s:.4f} to {slowest_s:.4f}) {speed:7.2f}x speed  "
            "{peak_mb:7.0f} MB {memory:5.2f}x".format(name=name, **row)
        )


def parser(description: str | None, repeats: int) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    options.add_argument("--repeats", type=int, default=repeats)
    options.add_argument("--json", action="store_true")
    return options
