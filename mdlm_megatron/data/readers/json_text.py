"""JSON Lines, JSON arrays, and indented objects one after another. The content tells which, not the name."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from mdlm_megatron.errors import UserError
from mdlm_megatron.textfile import BadRecord, Text, check_size

Found = tuple[str, dict[str, Any] | BadRecord]

_NOT_BLANK = re.compile("[^ \t\n\ufeff]")
_TOO_MUCH = "the JSON is nested too deeply, or has a number of thousands of digits"


class _Parser:
    """One grammar for every layout, so that a record means the same in each."""

    def __init__(self) -> None:
        self._repeated: str | None = None
        self._decoder = json.JSONDecoder(object_pairs_hook=self._object, strict=False)

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(record := dict(pairs)) < len(pairs):
            [(self._repeated, _)] = Counter(name for name, _ in pairs).most_common(1)
        return record

    def record(self, source: str, start: int, place: str) -> tuple[dict[str, Any] | BadRecord, int]:
        """Also returns where it ends."""
        self._repeated = None
        value, end = self._decoder.raw_decode(source, start)
        if self._repeated is not None:
            value = BadRecord(f"{place}: the field {self._repeated!r} appears twice", "a repeated field")
        elif not isinstance(value, dict):
            value = BadRecord(f"{place}: expected a JSON object, not a {type(value).__name__}", "no JSON object")
        return value, end


def read_json(text: Text) -> Iterator[Found]:
    first = text.first_line().strip()
    return _Values(text).records() if first.startswith("[") or first == "{" else _lines(text)


def _lines(text: Text) -> Iterator[Found]:
    parser = _Parser()
    for line in text.lines():
        if line and not line.isspace():
            place = text.place(text.lines_read)
            yield place, text.fault(line, text.lines_read) or _line(parser, line, place)


def _line(parser: _Parser, line: str, place: str) -> dict[str, Any] | BadRecord:
    try:
        record, end = parser.record(line, 0 if line[0] == "{" else len(line) - len(line.lstrip()), place)
        if line[end:].strip():
            raise json.JSONDecodeError("Extra data", line, end)
    except json.JSONDecodeError as error:
        why = f"not valid JSON ({error.msg}, column {error.pos + 1}); JSON Lines has one object per line"
        return BadRecord(f"{place}: {why}", "bad JSON")
    except (RecursionError, ValueError):
        return BadRecord(f"{place}: {_TOO_MUCH}", "bad JSON")
    return record


class _Values:
    """Holds one record at a time. Bad syntax can't be skipped here, since nothing says where the next record begins."""

    def __init__(self, text: Text) -> None:
        self._text, self._parser = text, _Parser()
        self._buffer, self._at, self._line = "", 0, text.lines_read + 1

    def records(self) -> Iterator[Found]:
        while start := self._peek():
            if start != "[":
                yield self._record(self._text.place(self._line))
                continue
            self._at += 1
            count = 0
            while self._peek() != "]":
                if count:
                    if self._peek() != ",":
                        raise self._broken("Expecting ',' or ']'", self._at)
                    self._at += 1
                    self._peek()
                count += 1
                yield self._record(f"{self._text.place(self._line)}, item {count}")
            self._at += 1

    def _peek(self) -> str:
        """Moves to the next character that is not blank."""
        while not (found := _NOT_BLANK.search(self._buffer, self._at)):
            self._move(len(self._buffer))
            if not self._more():
                return ""
        self._move(found.start())
        return found[0]

    def _move(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _more(self) -> bool:
        held = len(self._buffer) - self._at
        check_size(held, self._text, self._line)
        if more := self._text.read(held):  # doubling keeps a long record linear
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _record(self, place: str) -> Found:
        while True:
            try:
                record, end = self._parser.record(self._buffer, self._at, place)
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if not (unfinished and self._more()):
                    raise self._broken(error.msg, error.pos) from None
            except (RecursionError, ValueError):
                raise UserError(f"{place}: {_TOO_MUCH}") from None
            else:
                if end < len(self._buffer) - 16 or not self._more():  # a number may go on
                    break
        check_size(end - self._at, self._text, self._line)
        fault = self._text.fault(self._buffer[self._at : end], self._line)
        self._move(end)
        return place, fault or record

    def _broken(self, why: str, at: int) -> UserError:
        if fault := self._text.fault(self._buffer[self._at : at + 1], self._line):
            return UserError(str(fault))
        self._move(at)
        ended = "; the file seems cut off" if why.startswith("Unterminated") or at >= len(self._buffer) else ""
        return UserError(f"{self._text.place(self._line)}: not valid JSON ({why}){ended}")
