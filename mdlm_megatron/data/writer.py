"""Collects one split's tokens in MDS shards."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mdlm_megatron.data.manifest import ExamplesInfo, SplitInfo
from mdlm_megatron.data.preparation.shards import ShardWriter, encode_sample, write_index
from mdlm_megatron.data.tokenizer import Tokenizer

SHARD_BYTES = 1 << 25


def token_type(tokenizer: Tokenizer) -> np.dtype:
    return np.min_scalar_type(tokenizer.info.vocabulary.size - 1)


@dataclass(frozen=True)
class Encoded:
    """A stretch of a split's stream; or packed `rows` of examples, with their answers as `tokens`."""

    tokens: np.ndarray
    totals: Mapping[str, int]  # to be summed, under the names of the manifest
    rows: list[bytes] = field(default_factory=list)


class SplitWriter:
    """Each document is followed by the end-of-text token. Only the last sample may be short."""

    def __init__(
        self,
        folder: Path,
        tokenizer: Tokenizer,
        seq_len: int,
        shard_bytes: int = SHARD_BYTES,
        *,
        stem: str = "shard",
        examples: bool = False,
    ) -> None:
        self._folder, self._tokenizer, self._seq_len, self._examples = folder, tokenizer, seq_len, examples
        self._rest = np.empty(0, token_type(tokenizer))
        columns = {"tokens": self._rest.dtype} | ({"spans": np.dtype(np.uint32)} if examples else {})
        self._shards = ShardWriter(folder, stem, columns, shard_bytes)
        self.counts = np.zeros(tokenizer.info.vocabulary.size, np.int64)
        self._totals: Counter[str] = Counter()

    def add(self, document: str) -> int:
        """Returns the document's size in bytes."""
        pieces, size = list(self._tokenizer.pieces(document)) or [""], len(document.encode())
        tokens = self._tokenizer.encode_joined(pieces, [False] * (len(pieces) - 1) + [True])
        self.append(Encoded(tokens.astype(self._rest.dtype), {"documents": 1, "text_bytes": size}))
        return size

    def append(self, encoded: Encoded) -> None:
        self.counts += np.bincount(encoded.tokens, minlength=len(self.counts))
        self._totals.update(encoded.totals, tokens=len(encoded.tokens))
        for row in encoded.rows:
            self._shards.add(row)
        if not self._examples:
            tokens = np.concatenate([self._rest, encoded.tokens])
            whole = len(tokens) - len(tokens) % self._seq_len
            for sample in tokens[:whole].reshape(-1, self._seq_len):
                self._shards.add(encode_sample([sample]))
            self._rest = tokens[whole:]

    def flush(self) -> None:
        """Ends the split, or this part of it."""
        if len(self._rest):
            self._shards.add(encode_sample([self._rest]))
        self._shards.flush()
        self._rest = self._rest[:0]

    def finish(self) -> SplitInfo:
        self.flush()
        return join_parts(self._folder, [self.state()], self._seq_len, self._examples)

    def state(self) -> dict[str, Any]:
        shards = self._shards
        return {
            "index": np.bytes_(json.dumps({"entries": shards.entries, "totals": self._totals})),
            "counts": self.counts,
            "rest": self._rest,
            "data": np.frombuffer(bytes(shards.data), np.uint8),
            "sizes": np.array(shards.sizes, np.int64),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        shards, index = self._shards, json.loads(state["index"].item())
        shards.entries, shards.data, shards.sizes = index["entries"], bytearray(state["data"]), state["sizes"].tolist()
        self.counts, self._rest, self._totals = state["counts"], state["rest"], Counter(index["totals"])


def join_parts(folder: Path, states: Sequence[Mapping[str, Any]], seq_len: int, examples: bool) -> SplitInfo:
    """Writes one index for the shards of flushed writers. No shard is copied."""
    entries: list[dict[str, Any]] = []
    totals: Counter[str] = Counter()
    short = {}
    for index in (json.loads(state["index"].item()) for state in states):
        entries += index["entries"]
        totals.update(index["totals"])
        if not examples and (missing := -index["totals"].get("tokens", 0) % seq_len):
            short[len(entries) - 1] = entries[-1]["samples"] * seq_len - missing
    short.pop(len(entries) - 1, None)
    listed = {entry["raw_data"]["basename"] for entry in entries}
    for path in folder.glob("*.mds"):
        if path.name not in listed:  # from a run that was killed, on input that has since become shorter
            path.unlink(missing_ok=True)
    rows = sum(entry["samples"] for entry in entries)
    packing = ExamplesInfo(rows=rows, row_len=seq_len, given_tokens=totals["given"], pad_tokens=totals["pads"])
    return SplitInfo(
        **{name: totals[name] for name in ("documents", "tokens", "text_bytes")},
        digest=write_index(folder, entries),
        short_shards=short,
        examples=packing if examples else None,
    )
