"""Records in any format, for corpora and for prompts alike."""

import io
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from mdlm_megatron.compression import content_suffix, open_file
from mdlm_megatron.data.readers.json_text import Found, read_json
from mdlm_megatron.data.readers.parquet import read_parquet
from mdlm_megatron.data.readers.table import read_table
from mdlm_megatron.textfile import BadRecord, as_text, half_character

_TABLES = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
_PARQUET = (".parquet", ".pq")
SUFFIXES = (".jsonl", ".ndjson", ".json", *_TABLES, *_PARQUET)


def read_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """(place, record). A file with an unknown extension, or a pipe, is read as JSON."""
    with open_file(path) as raw:
        for place, record in scan_records(raw):
            if isinstance(record, BadRecord):
                raise record
            yield place, record


def scan_records(raw: io.BufferedReader, wanted: Collection[str] = ()) -> Iterator[Found]:
    """Goes on past a bad record. Fields other than the `wanted` ones may come as None."""
    suffix = content_suffix(Path(raw.name))
    if suffix in _PARQUET:
        yield from read_parquet(raw, wanted)
        return
    with as_text(raw) as text:
        yield from read_table(text, _TABLES[suffix]) if suffix in _TABLES else read_json(text)


def find_field(record: Mapping[str, Any], name: str) -> str:
    """The record's key for `name`, whatever its case; empty if there is none, or more than one."""
    alike = [name] if name in record else [key for key in record if key.strip().lower() == name.lower()]
    return alike[0] if len(alike) == 1 else ""


def no_field(record: Mapping[str, Any], place: str, what: str) -> BadRecord:
    return BadRecord(f"{place}: no field {what} (fields: {', '.join(map(repr, record)) or 'none'})", "a missing field")


def checked_text(value: Any, key: str, place: str) -> str:
    if not isinstance(value, str):
        raise BadRecord(f"{place}: the field {key!r} holds a {type(value).__name__}, not text", "no text in the field")
    if (at := half_character(value)) >= 0:
        why = f"the field {key!r} holds half a character, \\u{ord(value[at]):04x}; remove it"
        raise BadRecord(f"{place}: {why}", "half a character")
    return value
