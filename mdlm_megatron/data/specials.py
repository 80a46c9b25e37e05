"""Tells the special tokens that a chat template writes from the same spelling in a message, which stays text."""

import json
import re
import uuid
from typing import Any

import numpy as np

from mdlm_megatron.data.tokenizer import HuggingFaceTokenizer, Tokenizer

_ESCAPE = "\ufdd0"  # a noncharacter
_ESCAPED = re.compile(f"{_ESCAPE}([0-9a-fA-F]+){_ESCAPE}")


class Specials:
    """Messages go through `hide`, then the template, then `mark`, which leaves an alias for each real token.

    A copy of the tokenizer knows the aliases as tokens, so text around them is split just as around the real ones.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        vocabulary = tokenizer.info.vocabulary
        stored = json.loads(tokenizer.to_json()) if isinstance(tokenizer, HuggingFaceTokenizer) else {}
        added = [token for token in stored.get("added_tokens", []) if token["special"]]
        ids = {tokenizer.decode([token]): token for token in (vocabulary.mask_id, vocabulary.eos_id)}
        ids = {token["content"]: token["id"] for token in added} or ids
        secret = uuid.uuid4().hex
        self._aliases = {spelling: f"<{secret}{token}>" for spelling, token in ids.items()}
        self.ids = {self._aliases[spelling]: token for spelling, token in ids.items()}
        self.alias = re.compile(f"(<{secret}\\d+>)")
        self._spelled = re.compile("|".join(map(re.escape, sorted(ids, key=len, reverse=True))))
        self._starts = re.compile(f"(?=(?:{self._spelled.pattern}|{_ESCAPE})).", re.DOTALL)
        self._tokenizer = tokenizer
        self._real: np.ndarray | None = None  # by the copy's ids
        if added:
            self._learn_aliases(stored, added)

    def _learn_aliases(self, stored: dict[str, Any], added: list[dict[str, Any]]) -> None:
        import tokenizers

        backend = tokenizers.Tokenizer.from_str(json.dumps(stored))
        backend.add_tokens(
            [
                tokenizers.AddedToken(
                    self._aliases[t["content"]], lstrip=t["lstrip"], rstrip=t["rstrip"], normalized=False
                )
                for t in added
            ]
        )
        real = {backend.token_to_id(alias): token for alias, token in self.ids.items()}
        self._real = np.arange(max(*real, self._tokenizer.info.vocabulary.size) + 1)
        self._real[list(real)] = list(real.values())
        unknown = (stored["model"].get("unk_id"), stored["model"].get("unk_token"))
        reserved = [token["id"] for token in added if token["id"] not in unknown and token["content"] not in unknown]
        self._tokenizer = HuggingFaceTokenizer(backend, self._tokenizer.info, reserved)

    def hide(self, value: Any) -> Any:
        """Escapes the first character of each spelling, in every string of a JSON value."""
        if isinstance(value, str):
            if _ESCAPE not in value and not self._spelled.search(value):
                return value
            return self._starts.sub(lambda found: f"{_ESCAPE}{ord(found[0]):x}{_ESCAPE}", value)
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return list(map(self.hide, value)) if isinstance(value, list) else value

    def mark(self, rendered: str) -> str:
        marked = self._spelled.sub(lambda found: self._aliases[found[0]], rendered)
        return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), marked)

    def encode(self, marked: str, inside: bool = False) -> np.ndarray:
        if self._real is not None:
            return self._real[self._tokenizer.encode_inside(marked) if inside else self._tokenizer.encode([marked])[0]]
        parts = self.alias.split(marked)
        return np.concatenate([[self.ids[p]] if p in self.ids else self._tokenizer.encode([p])[0] for p in parts])
