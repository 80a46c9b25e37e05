"""Reads the curves in a run's metrics.jsonl, while the run may still be writing it."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from mdlm_megatron.checkpoint.run_format import check_run_format
from mdlm_megatron.errors import UserError
from mdlm_megatron.textfile import read_lines

Curves = dict[str, dict[float, float]]  # key -> step -> value


def read_curves(run: Path) -> Curves:
    """`run` is a run directory, or the file itself. What is no finite number becomes NaN: a gap in its curve."""
    path = run / "metrics.jsonl" if run.is_dir() else run
    check_run_format(path.parent)
    if not path.exists():
        raise UserError(f"{path} does not exist; name a run directory in which training has started")
    curves: Curves = defaultdict(dict)
    for number, line in read_lines(path):
        if not line.strip():
            continue
        try:
            record = json.loads(line, parse_int=float)
        except (ValueError, RecursionError):
            if not line.endswith("\n"):  # being written, or cut off by a crash
                break
            record = None
        if not isinstance(record, dict) or not isinstance(step := record.pop("step", None), float):
            raise UserError(f'{path}, line {number}: expected one JSON object with a number under "step"')
        for key, value in _numbers(record):
            curves[key][step] = value
    drawable = {key: points for key, points in curves.items() if not all(map(math.isnan, points.values()))}
    if not drawable:
        raise UserError(f"{path} holds no figures yet; wait for the first logged step")
    return {key: dict(sorted(points.items())) for key, points in drawable.items()}


def _numbers(record: dict[str, object], prefix: str = "") -> Iterator[tuple[str, float]]:
    """The parts of a mapping or list, such as the loss by mask ratio, are named `key/part`."""
    for key, value in record.items():
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value if isinstance(value, float) and math.isfinite(value) else math.nan
