"""Estimate a config's size, memory and time on H100s, and list the layouts that fit."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from mdlm_megatron.cli import train

_LAYOUT = ("tp", "pp", "dp", "interleave", "micro_batch", "recompute")


def add_arguments(parser: ArgumentParser) -> None:
    train.add_arguments(parser)
    add = parser.add_argument
    add("--gpus", metavar="N", type=int, help="default: cluster.nodes x cluster.gpus_per_node")
    add("--utilisation", metavar="U", type=float, default=0.45, help="of the bf16 peak (default: %(default)s)")
    add("--memory", metavar="GB", type=float, default=80, help="per GPU (default: %(default)s)")
    add("--json", action="store_true")


def run(arguments: Namespace) -> None:
    from mdlm_megatron.cluster.plan import plan
    from mdlm_megatron.config.files import load_config

    config = load_config(arguments.config, arguments.overrides)
    found = plan(config, arguments.gpus, arguments.utilisation, arguments.memory)
    print(json.dumps(found) if arguments.json else "\n".join(_lines(found)))


def _lines(found: dict[str, Any]) -> Iterator[str]:
    layout, limit = found["layout"], f"{found['gpu_memory_gb']:g} GB"
    yield f"parameters       {found['parameters']:,}, with a vocabulary of {found['vocab_size']:,}"
    yield f"tokens           {found['tokens']:,}, in samples of {found['seq_len']:,}"
    yield "GFLOP per token  " + ", ".join(f"{part} {n / 1e9:.3f}" for part, n in found["flops_per_token"].items())
    yield (
        f"estimated time   {found['estimated_gpu_hours']:,.0f} GPU-hours, or {found['estimated_days']:.1f} days on "
        f"{found['gpus']} H100s, assuming {found['utilisation']:.0%} of their bf16 peak"
    )
    yield "\nOn an H100 with Transformer Engine and Apex:"
    yield from (f"  {line}" for line in found["kernels"])
    if "problem" in layout:
        yield f"\nThis config's layout does not work on {found['gpus']} GPUs: {layout['problem']}"
    else:
        yield f"\nThis config's layout: {' '.join(f'{key}={layout[key]}' for key in _LAYOUT)}"
        yield f"  pipeline bubble {layout['bubble']:.1%}; estimated memory on the fullest GPU:"
        yield from (f"  {part:<12}{size:7.1f} GB" for part, size in layout["estimated_memory_gb"].items())
        yield f"  {'fits' if layout['fits'] else 'does NOT fit'} in {limit}"
    yield f"\nLayouts estimated to fit in {limit}:" + ("" if found["layouts_that_fit"] else " none; use more GPUs")
    if found["layouts_that_fit"]:
        yield "".join(f"{name:>12}" for name in (*_LAYOUT, "bubble", "GB"))
    for other in found["layouts_that_fit"]:
        cells = "".join(f"{other[key]:>12}" for key in _LAYOUT)
        yield f"{cells}{other['bubble']:12.1%}{other['estimated_memory_gb']['total']:12.1f}"
