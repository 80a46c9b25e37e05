"""Reads a split of fine-tuning examples."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from mdlm_megatron.data.manifest import SplitInfo
from mdlm_megatron.diffusion.samples import Samples
from mdlm_megatron.vocabulary import Vocabulary

StoredRow = Callable[[int], Mapping[str, np.ndarray]]


class Examples:
    """A stored row holds whole examples, as `tokens`, and where each one's answer starts and ends, as `spans`.

    A sample is as many rows as `seq_len` has room for. `shard_rows` is the number of rows in each shard.
    """

    def __init__(
        self, row: StoredRow, shard_rows: Sequence[int], info: SplitInfo, vocabulary: Vocabulary, seq_len: int
    ) -> None:
        self.info, self.vocabulary, self.seq_len = info, vocabulary, seq_len
        self._row, self._ends, self._joined = row, np.cumsum(shard_rows), info.rows_per_sample(seq_len)

    def __len__(self) -> int:
        return self.info.samples(self.seq_len)

    @property
    def shard_sizes(self) -> np.ndarray:
        """How many samples begin in each shard."""
        return np.diff(-(-self._ends // self._joined), prepend=0)

    def rows(self, sample: int) -> range:
        """The stored rows of a sample."""
        return range(sample * self._joined, min((sample + 1) * self._joined, int(self._ends[-1])))

    def samples(self, ids: Sequence[int]) -> Samples:
        tokens = np.full((len(ids), self.seq_len), self.vocabulary.eos_id, np.int64)
        trainable, starts = np.zeros(tokens.shape, bool), np.zeros(tokens.shape, np.int64)
        lengths = np.zeros(len(ids), np.int64)
        for index, sample in enumerate(ids):
            for row in map(self._row, self.rows(sample)):
                start, count = lengths[index], len(row["tokens"])
                tokens[index, start : start + count] = row["tokens"]
                for answer, end in (start + row["spans"].astype(np.int64)).tolist():
                    trainable[index, answer:end] = True
                    starts[index, end : end + 1] = 1
                lengths[index] += count
        parts = (tokens, lengths, trainable, starts.cumsum(1), np.ones(len(ids), bool))
        return Samples(*map(torch.from_numpy, parts))
