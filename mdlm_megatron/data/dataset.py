"""Reads a prepared split, at any sequence length, through mosaicml-streaming."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import xxhash

from mdlm_megatron.data.manifest import Manifest
from mdlm_megatron.data.tokenizer import FOLDER, TokenizerInfo
from mdlm_megatron.diffusion.samples import Samples
from mdlm_megatron.errors import UserError


class Dataset:
    """A split is one stream of tokens, and sample i is its i-th stretch of `seq_len`."""

    def __init__(self, folder: Path, split: str, seq_len: int, per_document: bool = False) -> None:
        # LocalDataset, unlike StreamingDataset, leaves no shared memory behind to block the next run.
        from streaming import LocalDataset

        manifest = Manifest.find(folder)
        self.seq_len, self.info = seq_len, manifest.splits[split]
        self.vocabulary = TokenizerInfo.read(folder / FOLDER).vocabulary
        self._folder, self._stored_len, self._per_document = folder / split, manifest.seq_len, per_document
        index = self._folder / "index.json"
        if not index.is_file() or xxhash.xxh3_128_hexdigest(index.read_bytes()) != self.info.digest:
            raise _damaged(index)
        self._stored = LocalDataset(str(self._folder))
        self._verified: set[int] = set()
        for shard in self._stored.shards:
            path = self._folder / shard.raw_data.basename
            if not path.is_file() or path.stat().st_size != shard.raw_data.bytes:
                raise _damaged(path)
            if not all(encoding.startswith("ndarray:") for encoding in shard.column_encodings):
                raise UserError(f"{path} holds {shard.column_encodings}, not tokens")  # `pkl` would run code

    def __len__(self) -> int:
        return self.info.samples(self.seq_len)

    @property
    def shard_sizes(self) -> np.ndarray:
        """How many samples begin in each shard."""
        ends = np.cumsum([shard.samples for shard in self._stored.shards]) * self._stored_len
        return np.diff(-(-ends.clip(max=self.info.tokens) // self.seq_len), prepend=0)

    def samples(self, ids: Sequence[int]) -> Samples:
        tokens = np.full((len(ids), self.seq_len), self.vocabulary.eos_id, np.int64)
        lengths = np.zeros(len(ids), np.int64)
        for row, sample in enumerate(ids):
            found = self._tokens(sample * self.seq_len, min((sample + 1) * self.seq_len, self.info.tokens))
            tokens[row, : len(found)], lengths[row] = found, len(found)
        samples = Samples.of(torch.from_numpy(tokens), torch.from_numpy(lengths))
        return samples.split_at(self.vocabulary.eos_id) if self._per_document else samples

    def _tokens(self, start: int, end: int) -> np.ndarray:
        first, skip = divmod(start, self._stored_len)
        parts = [self._stored_sample(index) for index in range(first, -(-end // self._stored_len))]
        return np.concatenate(parts)[skip : skip + end - start]

    def _stored_sample(self, index: int) -> np.ndarray:
        number, _ = self._stored.spanner[index]
        if number not in self._verified:
            # Streaming checks hashes only when it downloads.
            raw = self._stored.shards[number].raw_data
            if xxhash.xxh3_64_hexdigest((self._folder / raw.basename).read_bytes()) != raw.hashes["xxh3_64"]:
                raise _damaged(self._folder / raw.basename)
            self._verified.add(number)
        return self._stored.get_item(index)["tokens"]


def _damaged(path: Path) -> UserError:
    what = "differs from what `mdlm prepare` wrote" if path.exists() else "is missing"
    return UserError(f"{path} {what}; restore it, or prepare the data again")
