"""Comparisons as tables and as JSON."""

import platform
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from benchmarks.measure import Comparison, Figure, Measurement
from mdlm_megatron.parallel.job import Device
from mdlm_megatron.parallel.platform import installed

_PACKAGES = ("torch", "megatron-core", "transformer_engine", "transformers", "triton")


def machine(device: Device) -> dict[str, Any]:
    [cpu, *_] = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    host = f"{cpu}, {torch.get_num_threads()} threads"
    versions = {"python": platform.python_version()} | {name: installed(name) for name in _PACKAGES}
    if device == "cuda":
        host = f"{torch.cuda.get_device_name()}; {host}"
        versions |= {"cuda": torch.version.cuda, "cudnn": str(torch.backends.cudnn.version())}
    return {"hardware": host, "versions": {name: version for name, version in versions.items() if version}}


def heading(found: dict[str, Any]) -> str:
    return f"{found['hardware']}\n{', '.join(map(' '.join, found['versions'].items()))}"


def table(comparison: Comparison) -> str:
    rows = [(name, _times(result)) for name, result in comparison.results.items()]
    rows += [(figure.name, _value(figure)) for figure in comparison.figures]
    width = max(len(name) for name, _ in rows)
    return "\n".join(["", comparison.title, *(f"  {name:<{width}} {text}" for name, text in rows)])


def record(found: dict[str, Any], comparisons: Sequence[Comparison]) -> dict[str, Any]:
    return found | {
        "comparisons": [
            {
                "title": each.title,
                "results": {name: asdict(m) | {"median_s": m.median_s} for name, m in each.results.items()},
                "figures": [asdict(figure) | {"met": figure.met} for figure in each.figures],
            }
            for each in comparisons
        ]
    }


def _times(result: Measurement) -> str:
    memory = "" if result.peak_mb is None else f", peak {result.peak_mb:,.0f} MB"
    return f"{result.median_s:10.4f} s ({min(result.times_s):.4f} to {max(result.times_s):.4f}){memory}"


def _value(figure: Figure) -> str:
    text = f"{figure.value:10,.0f}" if abs(figure.value) >= 1000 else f"{figure.value:10.4g}"
    if figure.spread:
        text += "   ({:.3g} to {:.3g})".format(*figure.spread)
    if figure.met is not None:
        goal = f"at least {figure.at_least:g}" if figure.at_least is not None else f"at most {figure.at_most:g}"
        text += f"   target {goal}: {'met' if figure.met else 'MISSED'}"
    return text
