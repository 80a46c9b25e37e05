"""Reads documents: a text file is one, and so is each line of a JSON Lines file."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mdlm_megatron.data.records import checked_text, find_field, read_records
from mdlm_megatron.errors import UserError
from mdlm_megatron.textfile import read_text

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
        for place, record in read_records(path):
            if not (key := find_field(record, self.text_key)):
                fields = ", ".join(map(repr, record)) or "none"
                raise UserError(f"{place}: no field {self.text_key!r}; choose one with --text-key (fields: {fields})")
            yield None if record[key] is None else checked_text(record[key], key, place)


def _whole(path: Path) -> str:
    """Editors differ in how a file ends."""
    return read_text(path).rstrip() + "\n"
