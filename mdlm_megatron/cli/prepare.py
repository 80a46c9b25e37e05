"""Tokenize text and JSON Lines into shards, with a validation split."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", metavar="INPUT", nargs="+", type=Path, help="text files, JSON Lines files or folders")
    add("--out", metavar="DIR", required=True, type=Path, help="a new or empty folder")
    add("--tokenizer", metavar="bytes|NAME|PATH", required=True, help="bytes, or a Hugging Face tokenizer")
    add("--seq-len", metavar="N", required=True, type=int, help="tokens per sample")
    add("--val-fraction", metavar="F", type=float, default=0.01, help="share held out (default: %(default)s)")
    add("--text-key", metavar="K", default="text", help="the JSON field to read (default: %(default)s)")
    add("--mask-token", metavar="TOKEN", help="default: the tokenizer's own, else a new one")
    add(
        "--eos-token",
        metavar="TOKEN",
        help="what ends a document; default: the tokenizer's own, else a new one",
    )


def run(arguments: Namespace) -> None:
    from mdlm_megatron.data.documents import Corpus
    from mdlm_megatron.data.prepare import prepare

    corpus = Corpus(arguments.inputs, arguments.text_key)
    manifest = prepare(
        corpus,
        arguments.out,
        arguments.tokenizer,
        arguments.seq_len,
        val_fraction=arguments.val_fraction,
        mask_token=arguments.mask_token,
        eos_token=arguments.eos_token,
    )
    for name, split in manifest.splits.items():
        samples = split.samples(manifest.seq_len)
        print(f"{name}: {split.documents:,} documents, {split.tokens:,} tokens, {samples:,} samples")
    for what, count in corpus.skipped.items():
        print(f"skipped: {count:,} {what}")
