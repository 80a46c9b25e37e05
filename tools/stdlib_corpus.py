"""Writes the English prose of Python's standard library as JSON Lines: its reference topics and docstrings."""

import argparse
import ast
import json
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

_NOT_PROSE = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}


def sources() -> Iterator[str]:
    yield from (topics[name] for name in sorted(topics))
    root = Path(sysconfig.get_path("stdlib"))
    for path in sorted(root.rglob("*.py")):
        if _NOT_PROSE.isdisjoint(path.relative_to(root).parts):
            # Parsed, not imported: importing some modules opens windows or browsers.
            with warnings.catch_warnings(action="ignore"):
                nodes = ast.walk(ast.parse(path.read_bytes()))
            documented = (n for n in nodes if isinstance(n, ast.Module | ast.ClassDef | ast.FunctionDef))
            yield "\n\n".join(filter(None, map(ast.get_docstring, documented)))


def is_prose(paragraph: str) -> bool:
    letters = sum(character.isalpha() or character == " " for character in paragraph)
    return len(paragraph) >= 60 and paragraph.endswith(".") and letters >= 0.93 * len(paragraph)


def documents() -> Iterator[str]:
    seen = set()  # topics repeat one another, which would leak into the validation split
    for source in sources():
        kept = []
        for paragraph in (" ".join(block.split()) for block in source.split("\n\n")):
            if is_prose(paragraph) and paragraph not in seen:
                seen.add(paragraph)
                kept.append(paragraph)
        if kept:
            yield "\n".join(kept)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents()), encoding="utf-8")
