import re
from importlib import import_module
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "api.md").read_text()
# Under each heading that is a module or a class, the names in the first column of its table.
LISTED = {
    home: [name for cell in re.findall(r"^\| (`.*?) \|", text, re.M) for name in re.findall(r"`(\w+)", cell)]
    for home, text in re.findall(r"^## `([\w.]+)`\n(.*?)(?=^## |\Z)", PAGE, re.M | re.S)
}


def found(home):
    module, _, last = home.rpartition(".")
    return getattr(import_module(module), last) if last[0].isupper() else import_module(home)


@pytest.mark.parametrize("home", LISTED)
def test_every_listed_name_exists(home):
    assert LISTED[home]
    assert [name for name in LISTED[home] if not hasattr(found(home), name)] == []


@pytest.mark.parametrize("home", ["mdlm_megatron", "mdlm_megatron.plugin"])
def test_the_page_lists_just_what_is_exported(home):
    assert sorted(set(LISTED[home]) - {"__version__"}) == sorted(found(home).__all__)
