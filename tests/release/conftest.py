import shutil
from pathlib import Path

import pytest

STORED = Path(__file__).with_name("stored")


@pytest.fixture
def stored(request, tmp_path, monkeypatch):
    """Works in a copy of what an earlier release wrote."""
    folder = shutil.copytree(STORED / getattr(request, "param", "format-2"), tmp_path / "copy")
    monkeypatch.chdir(folder)
    return folder
