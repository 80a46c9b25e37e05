"""Reads documents: a text file is one, and so is each line of a JSON Lines file."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mdlm_megatron.errors import UserError
from mdlm_megatron.textfile import read_lines, read_text

_JSON = (".jsonl", ".ndjson", ".json")
_TEXT = (".txt", ".text", ".md", ".rst")
# Reading these as plain text would train on their syntax without a word.
_OTHER = (
    ".csv",
    ".tsv",
    ".parquet",
    ".arrow",
    ".gz",
    ".zst",
    ".zstd",
    ".bz2",
    ".xz",
    ".zip",
    ".pdf",
    ".docx",
)
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


@dataclass
class Corpus:
    """Can be read any number of times. `skipped` counts what the last reading left out, by reason."""

    inputs: Sequence[Path]
    text_key: str = "text"
    skipped: Counter[str] = field(default_factory=Counter)

    def __iter__(self) -> Iterator[str]:
        self.skipped.clear()
        for path in self._files():
            for text in self._records(path) if path.suffix.lower() in _JSON else [_whole(path)]:
                if text and not text.isspace():
                    yield text
                else:
                    self.skipped["documents with no text"] += 1

    def _files(self) -> list[Path]:
        files: dict[Path, Path] = {}
        for given in self.inputs:
            if not (given.is_file() or given.is_dir()):
                why = "is a pipe or device, and input is read twice" if given.exists() else "does not exist"
                raise UserError(f"{given} {why}; give a text or JSON Lines file, or a folder of them")
            if given.is_file() and given.suffix.lower() in _OTHER:
                raise UserError(f"{given}: {given.suffix} files are not read; convert it to text or JSON Lines")
            for path in self._below(given) if given.is_dir() else [given]:
                if path.resolve() in files:
                    self.skipped["files named twice"] += 1
                files.setdefault(path.resolve(), path)
        return list(files.values())

    def _below(self, folder: Path) -> Iterator[Path]:
        for path in sorted(folder.iterdir()):
            if path.name.startswith(".") or (path / "dataset.json").is_file():
                self.skipped["hidden files and prepared datasets"] += 1
            elif path.is_dir():
                if not folder.resolve().is_relative_to(path.resolve()):  # a link back up
                    yield from self._below(path)
            elif path.suffix.lower() in _JSON + _TEXT:
                yield path
            else:
                self.skipped[f"files of type '{path.suffix}'"] += 1

    def _records(self, path: Path) -> Iterator[str | None]:
        for number, line in read_lines(path):
            if line.strip():
                place = f"{path}:{number}"
                yield self._text(parse_record(line, place), place)

    def _text(self, record: dict[str, Any], place: str) -> str | None:
        key = self.text_key
        if key not in record:
            alike = [name for name in record if name.strip().lower() == key.lower()]
            if len(alike) != 1:
                fields = ", ".join(map(repr, record)) or "none"
                raise UserError(f"{place}: no field {key!r}; choose one with --text-key (fields: {fields})")
            key = alike[0]
        return None if record[key] is None else checked_text(record[key], key, place)


def parse_record(line: str, place: str) -> dict[str, Any]:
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
    except RecursionError:
        raise UserError(f"{place}: the JSON is nested too deeply") from None
    if not isinstance(record, dict):
        raise UserError(f"{place}: expected a JSON object, not a {type(record).__name__}; write one per line")
    return record


def checked_text(value: Any, key: str, place: str) -> str:
    if not isinstance(value, str):
        raise UserError(f"{place}: the field {key!r} holds a {type(value).__name__}, not text")
    if not value.isascii() and (half := _HALF_CHARACTER.search(value)):
        raise UserError(f"{place}: the field {key!r} holds half a character, \\u{ord(half[0]):04x}; remove it")
    return value


def _whole(path: Path) -> str:
    text = read_text(path)
    return text if text.endswith("\n") else text + "\n"
