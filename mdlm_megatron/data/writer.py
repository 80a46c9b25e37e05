"""Packs one split's documents into MDS shards."""

from pathlib import Path

import numpy as np
import xxhash

from mdlm_megatron.data.manifest import SplitInfo
from mdlm_megatron.data.tokenizer import Tokenizer

SHARD_BYTES = 1 << 25
_BATCH_CHARACTERS = 1 << 22
_BATCH_TEXTS = 1 << 13


class SplitWriter:
    """Each document is followed by the end-of-text token. Only the split's last sample may be short."""

    def __init__(self, folder: Path, tokenizer: Tokenizer, seq_len: int, shard_bytes: int = SHARD_BYTES) -> None:
        from streaming import MDSWriter

        self._folder, self._tokenizer, self._seq_len = folder, tokenizer, seq_len
        size = tokenizer.info.vocabulary.size
        self._dtype = np.min_scalar_type(size - 1)
        self._shards = MDSWriter(
            out=str(folder.absolute()),
            columns={"tokens": f"ndarray:{self._dtype.name}"},
            hashes=["xxh3_64"],
            size_limit=shard_bytes,
        )
        self.counts = np.zeros(size, np.int64)
        self._texts: list[str] = []
        self._ends: set[int] = set()  # the texts that end a document
        self._characters = self._documents = self._bytes = 0
        self._rest = np.empty(0, self._dtype)

    def add(self, document: str) -> int:
        """Returns the document's size in bytes."""
        before = self._bytes
        self._bytes += len(document.encode())
        self._documents += 1
        for piece in self._tokenizer.pieces(document):
            if self._characters >= _BATCH_CHARACTERS or len(self._texts) >= _BATCH_TEXTS:
                self._flush()
            self._texts.append(piece)
            self._characters += len(piece)
        self._ends.add(len(self._texts) - 1)
        return self._bytes - before

    def finish(self) -> SplitInfo:
        self._flush()
        if len(self._rest):
            self._shards.write({"tokens": self._rest})
        self._shards.finish()
        digest = xxhash.xxh3_128_hexdigest((self._folder / "index.json").read_bytes())
        tokens = int(self.counts.sum())
        return SplitInfo(documents=self._documents, tokens=tokens, text_bytes=self._bytes, digest=digest)

    def _flush(self) -> None:
        if not self._texts:
            return
        eos = np.array([self._tokenizer.info.vocabulary.eos_id])
        parts = []
        for index, ids in enumerate(self._tokenizer.encode(self._texts)):
            parts += [ids, eos] if index in self._ends else [ids]
        self._texts, self._ends, self._characters = [], set(), 0
        new = np.concatenate(parts)
        self.counts += np.bincount(new, minlength=len(self.counts))
        tokens = np.concatenate([self._rest, new.astype(self._dtype)])
        whole = len(tokens) - len(tokens) % self._seq_len
        for sample in tokens[:whole].reshape(-1, self._seq_len):
            self._shards.write({"tokens": sample})
        self._rest = tokens[whole:]
