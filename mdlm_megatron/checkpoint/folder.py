"""Finds checkpoints and reads what they say about themselves, with no torch and no pickle."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from mdlm_megatron.config.schema import Config
from mdlm_megatron.data.tokenizer import FOLDER, TokenizerInfo
from mdlm_megatron.errors import UserError
from mdlm_megatron.stored import Stored
from mdlm_megatron.vocabulary import Vocabulary

_NAME = re.compile(r"step-(\d+)")


class CheckpointInfo(Stored):
    FILE = "checkpoint.json"

    step: int
    config: Config  # as resolved: its architecture and length are explicit
    data_digest: str


def step_folder(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"step-{step:08d}"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    info: CheckpointInfo

    @property
    def vocabulary(self) -> Vocabulary:
        return TokenizerInfo.read(self.path / FOLDER).vocabulary

    @classmethod
    def newest(cls, run_dir: Path) -> Self | None:
        """A save gets its name by a rename when it is complete, so an interrupted one is never found."""
        folder = step_folder(run_dir, 0).parent
        paths = folder.iterdir() if folder.is_dir() else ()
        steps = {int(match[1]): path for path in paths if (match := _NAME.fullmatch(path.name))}
        return cls(steps[max(steps)], CheckpointInfo.read(steps[max(steps)])) if steps else None

    @classmethod
    def find(cls, path: Path, setting: str = "") -> Self:
        """`path` is one checkpoint, or a run directory."""
        if (path / CheckpointInfo.FILE).is_file():
            return cls(path, CheckpointInfo.read(path))
        if newest := cls.newest(path):
            return newest
        why = "holds no checkpoint" if path.is_dir() else "is not a folder"
        raise UserError(f"{setting}{path} {why}; use a run directory, or one of its checkpoints/step-* folders")
