"""The one place that turns a user's file into text, however it was saved."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path

from mdlm_megatron.errors import UserError

MAX_CHARACTERS = 2**31  # in what is held at once: a line, or a file that is read whole

# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Numbered lines, with any line end made "\\n". Only a line end ends a line: U+2028 does not."""
    number = 0
    try:
        with open(path, "rb") as raw:
            start = raw.peek(4)
            encoding = next((name for mark, name in _MARKS if start.startswith(mark)), "utf-8")
            # Escaping bad bytes, instead of failing a whole buffer, lets us name the line.
            text = io.TextIOWrapper(raw, encoding, errors="surrogateescape")
            while line := text.readline(MAX_CHARACTERS + 1):
                number += 1
                _check(line, f"{path}, line {number}")
                # Files that were joined with `cat` have a byte-order mark on later lines too.
                yield number, line.removeprefix("\ufeff")
    except UnicodeError as error:
        raise UserError(f"{path}: broken {encoding.upper()} after line {number}; save it as UTF-8") from error
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error


def read_text(path: Path) -> str:
    if path.is_file() and path.stat().st_size > MAX_CHARACTERS:
        raise UserError(f"{path} has more than {MAX_CHARACTERS:,} bytes, the limit for one document; split it")
    text = io.StringIO(newline="")
    text.writelines(line for _, line in read_lines(path))
    return text.getvalue()


def _check(line: str, place: str) -> None:
    if len(line) > MAX_CHARACTERS:
        raise UserError(f"{place}: the line has more than {MAX_CHARACTERS:,} characters; split it")
    if "\0" in line:
        raise UserError(
            f"{place}: a NUL byte, so this is a binary file or UTF-16 with no byte-order mark; save it as UTF-8"
        )
    if not line.isascii():
        try:
            line.encode()
        except UnicodeEncodeError as error:
            byte = ord(line[error.start]) & 0xFF
            raise UserError(
                f"{place}: byte 0x{byte:02x} is not UTF-8; convert the file, as in `iconv -f cp1252 -t utf-8`"
            ) from None
