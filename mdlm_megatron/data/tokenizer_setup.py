"""Turns `--tokenizer` into a stored tokenizer that has a mask token and an end-of-text token."""

import hashlib
import json
from pathlib import Path
from typing import Any

from mdlm_megatron.console import say
from mdlm_megatron.data.tokenizer import FOLDER, ByteTokenizer, TokenizerInfo, plain
from mdlm_megatron.errors import UserError
from mdlm_megatron.vocabulary import Vocabulary

# Tells apart tokenizers with one vocabulary but other rules. Part of the stored format: never change it.
_PROBE = "The  QUICK brown fox's 12345 jumps,\n\n\tover na\u00efve e\u0301 \ufb01 \u6f22\u5b57 \U0001f98a dogs. "


def store_tokenizer(source: str, owner: Path, mask_token: str | None = None, eos_token: str | None = None) -> None:
    folder = owner / FOLDER
    folder.mkdir(parents=True)
    if source == "bytes":
        if mask_token or eos_token:
            raise UserError("--tokenizer bytes has its own two markers; leave out --mask-token and --eos-token")
        ByteTokenizer.info.write(folder)
        return

    tokenizer = _open(source)
    eos = eos_token or tokenizer.eos_token or tokenizer.sep_token or "<|endoftext|>"
    mask = mask_token or tokenizer.mask_token or "<|mask|>"
    if mask == eos:
        raise UserError(f"{mask!r} can't be both the mask and the end-of-text token; use --mask-token '<|mask|>'")
    known = tokenizer.get_vocab()
    tokenizer.add_special_tokens({"eos_token": eos, "mask_token": mask})
    ids = tokenizer.get_vocab()
    for role, token in (("end-of-text", eos), ("mask", mask)):
        say(f"{role} token: {token} (id {ids[token]}{'' if token in known else ', added to the vocabulary'})")

    vocabulary = Vocabulary(max(ids.values()) + 1, mask_id=ids[mask], eos_id=ids[eos])
    probe = plain(tokenizer.backend_tokenizer).encode(_PROBE, add_special_tokens=False).ids
    identity = json.dumps([sorted(ids.items()), vocabulary.mask_id, vocabulary.eos_id, probe])
    fingerprint = hashlib.sha256(identity.encode()).hexdigest()
    tokenizer.save_pretrained(folder)
    TokenizerInfo(kind="huggingface", source=source, fingerprint=fingerprint, vocabulary=vocabulary).write(folder)


def _open(source: str) -> Any:
    if source.startswith(("/", ".", "~")) and not Path(source).exists():
        raise UserError(f"--tokenizer {source} does not exist")
    import transformers

    try:
        if Path(source).is_file():
            tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=source)
        elif Path(source, "tokenizer.json").is_file() and len(list(Path(source).glob("*config.json"))) == 0:
            tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(source)
        else:
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # anything from a hub error to a parser's
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"cannot load --tokenizer {source}: {reason}\n"
            "Use bytes, a Hugging Face name, a tokenizer's folder or a tokenizer.json."
        ) from None
    if not tokenizer.is_fast:
        raise UserError(f"--tokenizer {source} has no fast form; use one that has a tokenizer.json")
    return tokenizer
