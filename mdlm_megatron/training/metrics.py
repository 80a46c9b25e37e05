"""metrics.jsonl: one line per logged step, and one per validation."""

import json
from pathlib import Path
from typing import Any

from mdlm_megatron.stored import write_atomically


class MetricsFile:
    def __init__(self, run_dir: Path, resumed_step: int) -> None:
        """Drops what a run logged after its checkpoint, since those steps are about to be run again."""
        self._path = run_dir / "metrics.jsonl"
        lines = self._path.read_text("utf-8", "replace").splitlines() if self._path.exists() else []
        kept = [line for line in lines if _is_up_to(line, resumed_step)]
        write_atomically(self._path, "".join(f"{line}\n" for line in kept))

    def add(self, **record: Any) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record, allow_nan=False) + "\n")


def _is_up_to(line: str, step: int) -> bool:
    try:
        return bool(json.loads(line)["step"] <= step)
    except (ValueError, KeyError, TypeError):  # cut off by a crash
        return False
