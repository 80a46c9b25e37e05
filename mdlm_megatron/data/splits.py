"""A split as it was found: where its tokens lie. Nothing here is open, so it can be sent to the ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mdlm_megatron.data.bin_tokens import BinTokens
from mdlm_megatron.data.digest import digest_of
from mdlm_megatron.data.manifest import SplitInfo
from mdlm_megatron.data.mds import Shard
from mdlm_megatron.data.mds_tokens import MdsTokens
from mdlm_megatron.data.storage import Storage
from mdlm_megatron.data.token_ids import check_ids
from mdlm_megatron.vocabulary import Vocabulary


@dataclass(frozen=True)
class TextSplit:
    """The `info.tokens` tokens of a stream from `start` on. `info.text_bytes` is 0 where the text is unknown."""

    info: SplitInfo
    stream: MdsTokens | BinTokens
    start: int = 0

    @classmethod
    def whole(cls, stream: MdsTokens | BinTokens, digest: str) -> Self:
        return cls(SplitInfo(documents=0, tokens=int(stream.ends[-1]), text_bytes=0, digest=digest), stream)

    def part(self, start: int, end: int) -> Self:
        digest = digest_of(self.info.digest, start, end)
        info = SplitInfo(documents=0, tokens=end - start, text_bytes=0, digest=digest)
        return replace(self, info=info, start=self.start + start)

    def shard_sizes(self, seq_len: int) -> np.ndarray:
        """How many samples begin in each shard."""
        return np.diff(-(-(self.stream.ends - self.start).clip(0, self.info.tokens) // seq_len), prepend=0)

    def pieces(self, sample: int, seq_len: int) -> Iterator[tuple[int, int, int]]:
        """Each shard that the sample touches, with its start and end there."""
        ends = self.stream.ends
        start, end = self.start + sample * seq_len, self.start + min((sample + 1) * seq_len, self.info.tokens)
        if not self.start <= start < end:
            raise IndexError(f"there is no sample {sample} among {self.info.samples(seq_len)}")
        while start < end:
            shard = int(ends.searchsorted(start, "right"))
            first, stop = int(ends[shard - 1]) if shard else 0, min(end, int(ends[shard]))
            yield shard, start - first, stop - first
            start = stop

    def tokens(self, sample: int, seq_len: int, storage: Storage, vocabulary: Vocabulary) -> np.ndarray:
        parts = []
        for shard, start, end in self.pieces(sample, seq_len):
            parts.append(self.stream.read(storage, shard, start, end))
            check_ids(parts[-1], vocabulary, self.stream.file(shard).location)
        return np.concatenate(parts)


@dataclass(frozen=True)
class ExampleSplit:
    info: SplitInfo
    shards: list[Shard]


Split = TextSplit | ExampleSplit


def pooled(splits: Sequence[tuple[SplitInfo, float | None]]) -> tuple[SplitInfo, float | None]:
    """Several splits and their unigram baselines as one. What is unknown of one is unknown of all."""
    if len(splits) == 1:
        return splits[0]
    infos = [info for info, _ in splits]
    info = SplitInfo(
        documents=sum(info.documents for info in infos),
        tokens=sum(info.tokens for info in infos),
        text_bytes=sum(info.text_bytes for info in infos) * all(info.text_bytes for info in infos),
        digest=digest_of(*(info.digest for info in infos)),
    )
    nats = [part.tokens * unigram for part, unigram in splits if unigram is not None]
    return info, sum(nats) / info.tokens if len(nats) == len(splits) else None
