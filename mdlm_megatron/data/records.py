"""JSON Lines, for corpora and for prompts alike."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mdlm_megatron.errors import UserError
from mdlm_megatron.textfile import read_lines

_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


def read_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """(place, record) for each line that is not blank."""
    for number, line in read_lines(path):
        if line.strip():
            place = f"{path}, line {number}"
            yield place, _parse(line, place)


def find_field(record: Mapping[str, Any], name: str) -> str:
    """The record's key for `name`, whatever its case; empty if there is none, or more than one."""
    alike = [name] if name in record else [key for key in record if key.strip().lower() == name.lower()]
    return alike[0] if len(alike) == 1 else ""


def _parse(line: str, place: str) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(record := dict(pairs)) < len(pairs):
            [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
            raise UserError(f"{place}: the field {name!r} appears twice")
        return record

    try:
        record = json.loads(line, object_pairs_hook=without_repeats, strict=False)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{place}: not valid JSON ({error.msg}, column {error.colno}); JSON Lines has one object per line"
        ) from None
    except UserError:
        raise
    except (RecursionError, ValueError):
        raise UserError(f"{place}: the JSON is nested too deeply, or has a number of thousands of digits") from None
    if not isinstance(record, dict):
        raise UserError(f"{place}: expected a JSON object, not a {type(record).__name__}; write one per line")
    return record


def checked_text(value: Any, key: str, place: str) -> str:
    if not isinstance(value, str):
        raise UserError(f"{place}: the field {key!r} holds a {type(value).__name__}, not text")
    if not value.isascii() and (half := _HALF_CHARACTER.search(value)):
        raise UserError(f"{place}: the field {key!r} holds half a character, \\u{ord(half[0]):04x}; remove it")
    return value
