"""Finds the datasets that a config names, and checks that they go together."""

from collections.abc import Sequence
from dataclasses import replace

from mdlm_megatron.config.data import DataConfig
from mdlm_megatron.data.bin_tokens import BinTokens
from mdlm_megatron.data.chat import stored_template
from mdlm_megatron.data.formats import Found, find_dataset
from mdlm_megatron.data.splits import TextSplit
from mdlm_megatron.data.tokenizer_files import TokenizerFiles
from mdlm_megatron.errors import UserError


def find_members(config: DataConfig) -> tuple[list[Found], list[Found]]:
    """The datasets to train on, and those whose `val` splits are validated."""
    named = TokenizerFiles.named(config)
    setting = "data.mixture: " if config.mixture else "data.path="
    members = [find_dataset(location, config, named, setting) for location in config.weights]
    if config.val_fraction:
        if all(found.prepared or "val" in found.splits for found in members):
            raise UserError(
                f"data.val_fraction is for MDS sets and .bin files with no validation split, and {config.name} has "
                "none of those; leave it out, and use `mdlm prepare --val-fraction` or data.val_path"
            )
        members = [_held_out(found, config.val_fraction) for found in members]
    validated = [found for found in members if "val" in found.splits]
    if config.val_path:
        found = find_dataset(config.val_path, config, named, "data.val_path=")
        validated = [replace(found, splits={"val": found.splits.get("val") or found.splits["train"]})]
    _check_tokenizers([*members, *validated], named)
    _check_templates([*members, *validated], config.cache_dir)
    _check_distinct(members, validated)
    # In an order that neither the config's nor a move of the data changes.
    return members, sorted(validated, key=lambda found: found.splits["val"].info.digest)


def _held_out(found: Found, fraction: float) -> Found:
    whole = found.splits["train"]
    if found.prepared or "val" in found.splits or not isinstance(whole, TextSplit):
        return found
    tokens = whole.info.tokens
    cut = tokens - round(tokens * fraction)
    if not 0 < cut < tokens:
        side = "validate" if cut else "train"
        raise UserError(
            f"data.val_fraction={fraction} leaves none of the {tokens:,} tokens of {found.location} to {side}"
        )
    return replace(found, splits={"train": whole.part(0, cut), "val": whole.part(cut, tokens)})


def _check_tokenizers(datasets: Sequence[Found], named: TokenizerFiles | None) -> None:
    first = datasets[0]
    others = [(f"{found.location} has", found.tokenizer) for found in datasets[1:]]
    for what, tokenizer in [*([("data.tokenizer is", named)] if named else []), *others]:
        if tokenizer.info.fingerprint != first.tokenizer.info.fingerprint:
            raise UserError(
                f"the tokenizers differ: {first.location} has {first.tokenizer.info}, but {what} {tokenizer.info}; "
                "all data of a run needs one tokenizer, with the same mask and end-of-text tokens"
            )


def _check_templates(datasets: Sequence[Found], cache_dir: str | None) -> None:
    """A checkpoint carries one."""
    tuned = [found for found in datasets if any(split.info.examples for split in found.splits.values())]
    users = {stored_template(found.tokenizer.owner(cache_dir)): found.location for found in tuned}
    users.pop(None, None)
    if len(users) > 1:
        raise UserError(f"{' and '.join(users.values())} have different chat templates; prepare them with the same one")


def _check_distinct(members: Sequence[Found], validated: Sequence[Found]) -> None:
    trained: dict[str, Found] = {}
    for found in members:
        for digest, name in _contents(found, "train").items():
            if (same := trained.setdefault(digest, found)) is not found:
                raise UserError(f"{same.location} and {name} hold the same data; list it once, with both weights")
    for found in validated:
        for digest, name in _contents(found, "val").items():
            # With data.val_fraction, both splits are parts of the same pairs.
            if (also := trained.get(digest)) and (also is not found or digest == found.splits["val"].info.digest):
                raise UserError(
                    f"{name} would validate on the training data of {also.location}; move it away, or use other text"
                )


def _contents(found: Found, name: str) -> dict[str, str]:
    """digest -> location: of a split, and of each of Megatron's pairs in it."""
    split = found.splits[name]
    pairs = split.stream.pairs if isinstance(split, TextSplit) and isinstance(split.stream, BinTokens) else ()
    return {split.info.digest: found.location} | {pair.digest: pair.location for pair in pairs}
