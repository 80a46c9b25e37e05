"""dataset.json: what a prepared folder holds. It is written last, so it also marks the folder as whole."""

import math
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from mdlm_megatron.errors import UserError
from mdlm_megatron.stored import Stored


class SplitInfo(BaseModel, frozen=True):
    documents: int
    tokens: int  # end-of-text tokens included
    text_bytes: int
    digest: str  # of the index, which holds each shard's hash

    def samples(self, seq_len: int) -> int:
        return -(-self.tokens // seq_len)

    def bits_per_byte(self, nats_per_token: float) -> float:
        return nats_per_token * self.tokens / self.text_bytes / math.log(2)


class Manifest(Stored):
    FILE = "dataset.json"

    seq_len: int
    splits: dict[str, SplitInfo]
    unigram_nats: float | None  # per validation token, under the training split's add-one frequencies

    @classmethod
    def find(cls, folder: Path, setting: str = "data.path=") -> Self:
        if not (folder / cls.FILE).is_file():
            why = f"has no {cls.FILE}" if folder.is_dir() else "is not a local folder"
            raise UserError(f"{setting}{folder} {why}; use the --out folder of `mdlm prepare`")
        return cls.read(folder)
