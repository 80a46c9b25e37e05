"""dataset.json: what a prepared folder holds. It is written last, so it also marks the folder as whole."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel

from mdlm_megatron.errors import UserError
from mdlm_megatron.stored import Stored, write_atomically

INDEX = "index.json"  # of each split, and of any MDS set


class ExamplesInfo(BaseModel, frozen=True):
    """How a split of fine-tuning examples is packed."""

    rows: int
    row_len: int
    given_tokens: int
    pad_tokens: int


class SplitInfo(BaseModel, frozen=True):
    """In a split of examples, `documents` counts those, and `tokens` and `text_bytes` their answers alone."""

    documents: int
    tokens: int  # end-of-text tokens included
    text_bytes: int
    digest: str  # of the index, which holds each shard's hash
    short_shards: dict[int, int] = {}  # number -> tokens, where a part ends in a short sample before the split does
    examples: ExamplesInfo | None = None

    def samples(self, seq_len: int) -> int:
        if self.examples:
            return -(-self.examples.rows // self.rows_per_sample(seq_len))
        return -(-self.tokens // seq_len)

    def rows_per_sample(self, seq_len: int) -> int:
        assert self.examples
        if seq_len < (row_len := self.examples.row_len):
            raise UserError(
                f"the examples were packed for {row_len} tokens, and a length of {seq_len} would cut them; "
                f"use data.seq_len={row_len} or more, or prepare them with --seq-len {seq_len}"
            )
        return seq_len // row_len

    def shard_tokens(self, shard_samples: Sequence[int], stored_len: int) -> np.ndarray:
        """Of a split of text. All samples have `stored_len` tokens, except that a shard's last may have fewer."""
        tokens = np.array(shard_samples, np.int64) * stored_len
        tokens[list(self.short_shards)] = list(self.short_shards.values())
        tokens[-1] = self.tokens - tokens[:-1].sum()
        return tokens

    def bits_per_byte(self, nats_per_token: float) -> float:
        return nats_per_token * self.tokens / self.text_bytes / math.log(2)


class Manifest(Stored):
    FILE = "dataset.json"
    VERSION = 2

    seq_len: int
    splits: dict[str, SplitInfo]
    unigram_nats: float | None  # per validation token, under the training split's add-one frequencies

    def write(self, folder: Path) -> None:
        """As version 1 where that says it all, so that older releases refuse only what they would misread."""
        newer = any(split.examples or split.short_shards for split in self.splits.values())
        fields = {"format_version": 2 if newer else 1, **self.model_dump(mode="json", exclude_defaults=True)}
        write_atomically(folder / self.FILE, json.dumps(fields, indent=2) + "\n")

    @classmethod
    def find(cls, folder: Path, setting: str = "data.path=") -> Self:
        if not (folder / cls.FILE).is_file():
            why = f"has no {cls.FILE}" if folder.is_dir() else "is not a local folder"
            raise UserError(f"{setting}{folder} {why}; use the --out folder of `mdlm prepare`")
        return cls.read(folder)
