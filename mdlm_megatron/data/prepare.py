"""`mdlm prepare`: documents to a folder of token shards, with a validation split and the tokenizer."""

import os
import shutil
from pathlib import Path

import numpy as np

from mdlm_megatron.console import Progress, say
from mdlm_megatron.data.documents import Corpus
from mdlm_megatron.data.holdout import MIN_FRACTION, Holdout
from mdlm_megatron.data.manifest import Manifest
from mdlm_megatron.data.tokenizer import Tokenizer, load_tokenizer
from mdlm_megatron.data.tokenizer_setup import store_tokenizer
from mdlm_megatron.data.writer import SHARD_BYTES, SplitWriter
from mdlm_megatron.errors import UserError
from mdlm_megatron.stored import publish

MAX_SEQ_LEN = 1 << 22


def prepare(
    corpus: Corpus,
    out: Path,
    tokenizer: str,
    seq_len: int,
    *,
    val_fraction: float = 0.01,
    mask_token: str | None = None,
    eos_token: str | None = None,
    shard_bytes: int = SHARD_BYTES,
) -> Manifest:
    if not 1 <= seq_len <= MAX_SEQ_LEN:
        raise UserError(f"--seq-len {seq_len} is not valid; use 1 to {MAX_SEQ_LEN}")
    if val_fraction and not MIN_FRACTION <= val_fraction < 1:
        raise UserError(f"--val-fraction {val_fraction} is not valid; use 0, or {MIN_FRACTION} to below 1")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"--out {out} exists and is not an empty folder; remove it, or choose another")

    out = out.resolve()
    partial = out.with_name(f".{out.name}.{os.getpid()}.partial")
    try:
        store_tokenizer(tokenizer, partial, mask_token, eos_token)
        # This first reading also finds every broken record, before the slow part begins.
        say("checking the input")
        holdout = Holdout.plan(corpus, val_fraction)
        if not holdout.total_bytes:
            skipped = "".join(f"; skipped {count:,} {what}" for what, count in corpus.skipped.items())
            raise UserError(f"no text in {', '.join(map(str, corpus.inputs))}{skipped}")
        manifest = _write(corpus, holdout, partial, load_tokenizer(partial), seq_len, shard_bytes)
        publish(partial, out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return manifest


def _write(
    corpus: Corpus, holdout: Holdout, folder: Path, tokenizer: Tokenizer, seq_len: int, shard_bytes: int
) -> Manifest:
    names = ("train", "val") if holdout.fraction else ("train",)
    writers = {name: SplitWriter(folder / name, tokenizer, seq_len, shard_bytes) for name in names}
    with Progress("tokenizing", holdout.total_bytes, "B") as progress:
        for document in corpus:
            for name, text in holdout.split(document):
                progress.advance(writers[name].add(text))
    splits = {name: writer.finish() for name, writer in writers.items()}
    if not splits["train"].tokens:
        raise UserError(f"--val-fraction {holdout.fraction} leaves nothing to train on; use a smaller one")
    if "val" in splits and not splits["val"].tokens:
        raise UserError(f"--val-fraction {holdout.fraction} holds out no text; use a larger one, or 0 for none")
    unigram = _unigram(writers["train"].counts, writers["val"].counts) if "val" in splits else None
    manifest = Manifest(seq_len=seq_len, splits=splits, unigram_nats=unigram)
    manifest.write(folder)
    return manifest


def _unigram(train: np.ndarray, val: np.ndarray) -> float:
    return float(-(val * np.log((train + 1) / (train + 1).sum())).sum() / val.sum())
