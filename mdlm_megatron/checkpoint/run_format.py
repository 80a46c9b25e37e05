"""The format version of a run directory. Each start notes its own in the history, so the highest is the folder's."""

import contextlib
import json
from pathlib import Path

from mdlm_megatron.stored import check_version

HISTORY = "history.jsonl"
VERSION = 1  # also of a history that names none


def check_run_format(run_dir: Path) -> None:
    path = run_dir / HISTORY
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        version = VERSION
        with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):  # an end, or cut off by a crash
            version = json.loads(line)["format_version"]
        check_version(run_dir, version, VERSION)
