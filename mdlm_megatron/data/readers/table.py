"""CSV and TSV. Every cell is text, so `007` stays `007`."""

import csv
import re
from collections import Counter
from collections.abc import Iterator

from mdlm_megatron.data.readers.json_text import Found
from mdlm_megatron.errors import UserError
from mdlm_megatron.textfile import BadRecord, Text, check_size

_SEPARATORS = ",\t;|"
_NONE = "\0"  # for a table of one column; no line that passes as text has it
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\n')


def read_table(text: Text, usual: str) -> Iterator[Found]:
    """The separator is the one that the header has most of; `usual` wins a tie."""
    csv.field_size_limit(2**31 - 1)
    start = text.first_line()
    while start and not start.strip(_SEPARATORS + " \n"):
        next(text.lines())
        start = text.first_line()
    if hint := _EXCEL_HINT.fullmatch(start):
        next(text.lines())
    unquoted = re.sub('"[^"]*"', "", start)
    separator = hint[1] if hint else max(usual + _SEPARATORS, key=unquoted.count)
    spaced = 0 < unquoted.count(separator) == unquoted.count(f"{separator} ") and separator != "\t"  # as typed by hand
    rows = _rows(text, separator if separator in unquoted else _NONE, "\t" in (usual, separator), spaced)
    names: list[str] = []
    for place, cells in rows:
        if isinstance(cells, BadRecord):
            if not names:
                raise UserError(str(cells))
            yield place, cells
        elif not names:
            names = _header(cells, place)
        elif len(cells) < len(names) or any(cells[len(names) :]):
            why = f"{len(cells)} cells, but the header has {len(names)}; put a cell with {separator!r} in quotes"
            yield place, BadRecord(f"{place}: {why}", "the wrong number of cells")
        elif len(names) == 1 or cells != names:  # files that were joined with `cat` repeat the header
            yield place, {name: cell for name, cell in zip(names, cells, strict=False) if name.strip()}


def _header(cells: list[str], place: str) -> list[str]:
    while cells and not cells[-1].strip():
        cells.pop()
    if not cells:
        raise UserError(f"{place}: the header names no column")
    [(name, count)] = Counter(cell.strip() for cell in cells if cell.strip()).most_common(1)
    if count > 1:
        raise UserError(f"{place}: the column {name!r} appears twice")
    return cells


def _rows(text: Text, separator: str, tabs: bool, spaced: bool) -> Iterator[tuple[str, list[str] | BadRecord]]:
    """Those that are not blank."""
    first, size, last = 0, 0, ""
    fault: BadRecord | None = None

    def lines() -> Iterator[str]:
        nonlocal size, last, fault
        for last in text.lines():
            check_size(size := size + len(last), text, first)
            fault = fault or text.fault(last, text.lines_read)
            yield last

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=spaced, strict=True)
    while True:
        first, size, fault = text.lines_read + 1, 0, None
        place = text.place(first)
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error as error:
            cells, why = [], f'{place}: bad quoting ({error}); in a quoted cell, write " as ""'
            if text.lines_read > first or "end of data" in str(error):  # the rows that it swallowed are lost too
                raise UserError(str(fault or f"{why}, and close the cell with another")) from None
            if tabs:  # many programs write TSV with no quoting at all
                cells = last.removesuffix("\n").split(separator)
            else:
                fault = fault or BadRecord(why, "bad quoting")
        quoted_blank = separator == _NONE and last.startswith('"')  # an empty text, not a blank line
        if fault or quoted_blank or any(cell and not cell.isspace() for cell in cells):
            yield place, fault or cells
