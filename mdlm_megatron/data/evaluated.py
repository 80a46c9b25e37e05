"""The split that `mdlm eval` is asked about, of any format, local or remote."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from mdlm_megatron.config.data import DataConfig
from mdlm_megatron.console import say
from mdlm_megatron.data.formats import Found, find_dataset
from mdlm_megatron.data.manifest import SplitInfo
from mdlm_megatron.data.storage import Storage
from mdlm_megatron.data.tokenizer_files import TokenizerFiles
from mdlm_megatron.errors import UserError, one_of

if TYPE_CHECKING:
    from mdlm_megatron.data.dataset import Dataset


@dataclass(frozen=True)
class EvaluatedData:
    """Found before the ranks start, and sent to them."""

    config: DataConfig
    found: Found
    split: str

    @classmethod
    def find(cls, location: str, split: str, model: Path, longest: int, per_document: bool = False) -> Self:
        """`model` holds the model's tokenizer. `longest` is the length for data that has none of its own."""
        config = DataConfig(path=location or ".", seq_len=longest, per_document=per_document)
        found = find_dataset(config.path, config, TokenizerFiles.of(str(model), Storage(config)), "--data ")
        if split not in found.splits:
            raise UserError(f"--split {split} is not valid; use {one_of(found.splits)}")
        if not found.prepared:
            say("\n".join([f"{location} names no tokenizer, so its ids are taken for the model's", *found.notes]))
        return cls(config, found, split)

    @property
    def info(self) -> SplitInfo:
        """`text_bytes` is 0 if another program wrote the data."""
        return self.found.splits[self.split].info

    @property
    def stored_len(self) -> int:
        return self.found.seq_len

    @property
    def tokenizer_owner(self) -> Path:
        return self.found.tokenizer.owner(None)

    def open(self, seq_len: int) -> "Dataset":
        from mdlm_megatron.data.dataset import Dataset

        split, vocabulary = self.found.splits[self.split], self.found.tokenizer.info.vocabulary
        return Dataset.of(split, vocabulary, seq_len, self.config.per_document, Storage(self.config))
