"""A model's weights, tokenizer and settings, wherever they are stored."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from mdlm_megatron.checkpoint.folder import Checkpoint
from mdlm_megatron.config.schema import Architecture
from mdlm_megatron.data.tokenizer import check_same_tokenizer

if TYPE_CHECKING:
    from mdlm_megatron.checkpoint.tensors import Held


@dataclass(frozen=True)
class ModelSource:
    """Found before the ranks start, and sent to them."""

    checkpoint: Checkpoint

    @property
    def path(self) -> Path:
        return self.checkpoint.path

    @property
    def architecture(self) -> Architecture:
        return self.checkpoint.info.config.model

    @property
    def lines(self) -> list[str]:
        """What a run that starts from here tells its user."""
        return [f"weights and architecture from {self.path}"]

    def check_tokenizer(self, data: Path) -> None:
        """`data` holds the tokenizer that the model is about to be used with."""
        check_same_tokenizer(data, self.path)

    def load(self, held: Iterable["Held"]) -> None:
        """Fills this rank's weights in place, and zeroes their padding. A collective."""
        from mdlm_megatron.checkpoint.tensors import load_tensors

        load_tensors(held, self.path)


def find_model(name: str | Path, setting: str = "") -> ModelSource:
    return ModelSource(Checkpoint.find(Path(name), setting))
