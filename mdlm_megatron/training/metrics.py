"""A run's JSON Lines files, such as metrics.jsonl: one line per logged step, and one per validation."""

import json
import math
import os
from pathlib import Path
from typing import Any

from mdlm_megatron.errors import RunError
from mdlm_megatron.stored import write_atomically


class MetricsFile:
    def __init__(self, run_dir: Path, resumed_step: float = math.inf, name: str = "metrics.jsonl") -> None:
        """Drops what a run logged after its checkpoint, since those steps are about to be run again."""
        self._path = run_dir / name
        lines = self._path.read_text("utf-8", "replace").splitlines() if self._path.exists() else []
        kept = [line for line in lines if _is_up_to(line, resumed_step)]
        if lines or name == "metrics.jsonl":
            write_atomically(self._path, "".join(f"{line}\n" for line in kept))

    def add(self, **record: Any) -> dict[str, Any]:
        """Returns the record as written: JSON has no NaN, so that is null."""
        record = {key: None if _is_not_finite(value) else value for key, value in record.items()}
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(record, allow_nan=False) + "\n")
        except OSError as error:
            raise RunError(f"cannot write {self._path}: {error.strerror}. Earlier checkpoints are whole") from None
        return record

    def sync(self) -> None:
        """Before a checkpoint: if the node dies, the lines of the steps that won't be run again must survive."""
        with self._path.open("rb") as file:
            os.fsync(file.fileno())


def _is_not_finite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _is_up_to(line: str, step: float) -> bool:
    try:
        return bool(json.loads(line)["step"] <= step)
    except (ValueError, KeyError, TypeError):  # cut off by a crash
        return False
