"""Fills in train.sbatch, so that whatever a user typed stays text."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from importlib import resources

from mdlm_megatron.errors import UserError

Setting = str | int | list[str]


def template() -> str:
    return resources.files(__package__).joinpath("train.sbatch").read_text("utf-8")


def render(options: Sequence[str], settings: Mapping[str, Setting]) -> str:
    """`options` replace the #SBATCH lines, and each setting the line that assigns it."""
    lines = template().splitlines()
    for name, value in settings.items():
        place = next(number for number, line in enumerate(lines) if line.startswith(f"{name}="))
        words = f"({' '.join(map(_word, value))})" if isinstance(value, list) else _word(str(value))
        lines[place] = f"{name}={words}"
    directives = [number for number, line in enumerate(lines) if line.startswith("#SBATCH")]
    lines[directives[0] : directives[-1] + 1] = map(_directive, options)
    return "\n".join(lines) + "\n"


def _word(text: str) -> str:
    """On one line, since sbatch refuses a script with a carriage return before a line feed."""
    if text.isprintable():
        return shlex.quote(text)
    escaped = (
        char if char.isprintable() and char not in "\\'" else "".join(f"\\x{byte:02x}" for byte in os.fsencode(char))
        for char in text
    )
    return f"$'{''.join(escaped)}'"


def _directive(option: str) -> str:
    """sbatch splits these lines by rules of its own: a backslash escapes within any quotes."""
    if not option.isprintable():
        raise UserError(f"{option!r} holds a line break or control character, which an #SBATCH line can't; remove it")
    if re.fullmatch(r"[\w@%+=:,./-]+", option):
        return f"#SBATCH {option}"
    name, _, value = option.partition("=")
    return f'#SBATCH {name}="{re.sub(r'(["\\])', r"\\\1", value)}"'
