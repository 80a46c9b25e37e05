"""The blocks of code in the README and the docs, run as reader.py describes."""

import json

import pytest

from tests.docs.pages import PAGES, README
from tests.docs.reader import follow
from tests.docs.shell import commands_in


def test_the_readme_goes_from_text_to_an_export(folder):
    [sample] = map(json.loads, (folder / "samples.jsonl").read_text().splitlines())
    assert sample["text"].startswith("Once upon")
    assert (folder / "models" / "mine" / "config.json").is_file()


@pytest.mark.parametrize("page", [page for page in PAGES if page != README], ids=lambda page: page.stem)
def test_a_page_can_be_followed(page, folder):
    follow(page)


MARK = "<!-- not run: needs SLURM -->\n"


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("```bash\nmdlm eval runs/absent --data data/mine\nmdlm config\n```", "page.md:1"),
        ("- an item\n\n  ```bash\n  mdlm eval runs/absent --data data/mine | cat\n  ```", "page.md:3"),
        ("```bash\nmake --version\n```", "page.md:1"),
        ("```sh\nmdlm config\n```", "no rule"),
        ("<!-- not run: -->\n```bash\nfalse\n```", "page.md:2"),
        (f"{MARK}\nText.\n\n```bash\nfalse\n```", "no block follows"),
        (f"{MARK}```bash\nmdlm submit 1b --knots 4\n```", "is refused"),
        (f"{MARK}```bash\nsrun mdlm train 2b\n```", "is refused"),
        (f"{MARK}```bash\nmdlm train 1b parallel.tp=3\n```", "is refused"),
        (f"{MARK}```bash\nmdlm sample runs/a --length 1 train.steps=1\n```", "is refused"),
        ("```bash\nmdlm train tiny data.path=data/mine train.steps=many\n```", "is refused"),
        ("<!-- not run: slow. Instead:\nfalse\n-->\n```bash\ntrue\n```", "page.md:4"),
        ("```python\nassert 1 == 2, 'it ran'\n```", "it ran"),
        ("```yaml\ntrain: {stepz: 1}\n```", "unknown setting"),
    ],
)
def test_a_wrong_block_is_noticed(text, error, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.md").write_text(text + "\n")
    with pytest.raises((AssertionError, ValueError), match=error):
        follow(tmp_path / "page.md")


def test_commands_are_found_inside_other_commands():
    script = """
        srun --gpus=1 mdlm doctor | tail  # not mdlm plan
        sbatch --wrap \\
          'A=$(hostname) mdlm prepare "my texts" \\
             --part $ID/4'
        torchrun -m mdlm_megatron train 8b && mdlm config > names.txt
    """
    expected = [["doctor"], ["prepare", "my texts", "--part", "0/4"], ["train", "8b"], ["config"]]
    assert list(commands_in(script)) == expected
