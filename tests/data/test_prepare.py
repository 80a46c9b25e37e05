import json
import math
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from streaming import LocalDataset

from mdlm_megatron import textfile
from mdlm_megatron.cli import main
from mdlm_megatron.data.dataset import Dataset
from mdlm_megatron.data.documents import Corpus
from mdlm_megatron.data.holdout import Holdout
from mdlm_megatron.data.manifest import Manifest
from mdlm_megatron.data.prepare import prepare

TEXTS = ["naïve 漢字", "one\u2028line\nand another", "<|mask|> and <|endoftext|>"]
JSONL = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
TEXT = "naïve 漢字\n\nsecond paragraph\n"


def stored(folder, split="train"):
    return [token for sample in LocalDataset(str(folder / split)) for token in sample["tokens"].tolist()]


def expected(texts):
    return [token for text in texts for token in (*text.encode(), 256)]


@pytest.fixture
def run(tmp_path):
    def prepare_file(name, content, *options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        basics = [
            "--out",
            str(tmp_path / "out"),
            "--tokenizer",
            "bytes",
            "--seq-len",
            "8",
            "--val-fraction",
            "0",
        ]
        return main(["prepare", str(tmp_path / name), *basics, *options])

    return prepare_file


SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "final-blank-lines": lambda text: f"{text}\n  \n".encode(),
    "no-final-newline": lambda text: text[:-1].encode(),
}


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize(
    ("name", "content", "texts"), [("a.txt", TEXT, [TEXT]), ("A.JSONL", JSONL, TEXTS)], ids=["text", "jsonl"]
)
def test_however_a_file_was_saved_it_gives_the_same_tokens(run, tmp_path, how, name, content, texts):
    assert run(name, SAVED[how](content)) == 0
    assert stored(tmp_path / "out") == expected(texts)


def test_blank_lines_and_empty_texts_are_skipped_and_counted(run, tmp_path, capsys):
    assert run("a.json", JSONL.replace('{"text', '\n{"id": 1, "Text') + '{"text": null}\n{"text": " "}\n') == 0
    assert stored(tmp_path / "out") == expected(TEXTS)
    assert "skipped: 2 documents with no text" in capsys.readouterr().out


def test_a_folder_is_read_in_order_and_each_file_once(tmp_path):
    (tmp_path / "in" / "a").mkdir(parents=True)
    for name in ("b.txt", "a/c.md", ".hidden.txt", "picture.png"):
        (tmp_path / "in" / name).write_text(name + "\n")
    corpus = Corpus([tmp_path / "in", tmp_path / "in" / "b.txt"])
    assert list(corpus) == ["a/c.md\n", "b.txt\n"]
    assert corpus.skipped.total() == 3


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.jsonl", JSONL + '{"text": "cut', [], "a.jsonl, line 4: not valid JSON"),
        (
            "a.jsonl",
            '{"body": "x", "id": 1}',
            [],
            "a.jsonl, line 1: no field 'text'; choose one with --text-key (fields: 'body', 'id')",
        ),
        ("a.jsonl", '{"text": 3}', [], "holds a int, not text"),
        ("a.jsonl", '{"text": "a", "text": "b"}', [], "appears twice"),
        ("a.jsonl", '{"text": "\\ud83d"}', [], "half a character"),
        ("a.json", '["a"]', [], "expected a JSON object"),
        ("a.txt", "fine\ncafé\n".encode("cp1252"), [], "a.txt, line 2: byte 0xe9 is not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), [], "UTF-16 with no byte-order mark"),
        ("a.txt", "text".encode("utf-16")[:-1], [], "broken UTF-16"),
        ("a.txt", "", [], "no text in"),
        ("a.csv", "text\nhello\n", [], ".csv files are not read"),
        ("a.txt", TEXT, ["--seq-len", "0"], "--seq-len 0"),
        ("a.txt", TEXT, ["--val-fraction", "10"], "--val-fraction 10"),
        ("a.txt", TEXT, ["--val-fraction", "0.001"], "holds out no text"),
        ("a.txt", TEXT, ["--tokenizer", "./nowhere"], "./nowhere does not exist"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(run, tmp_path, capsys, name, content, options, message):
    assert run(name, content, *options) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_document_past_the_limit_is_refused(run, capsys, monkeypatch, name):
    monkeypatch.setattr(textfile, "MAX_CHARACTERS", 10)
    assert run(name, JSONL) == 2
    assert "more than 10" in capsys.readouterr().err


def test_an_existing_dataset_is_not_overwritten(run, tmp_path):
    assert [run("a.txt", TEXT), run("a.txt", "other")] == [0, 2]
    assert stored(tmp_path / "out") == expected([TEXT])


@settings(max_examples=25)
@given(
    st.lists(st.text("abé \n", max_size=200).map("x".__add__), min_size=1),
    st.integers(1, 40),
    st.integers(1, 40),
)
def test_packing_loses_and_repeats_nothing_at_any_training_length(tmp_path_factory, texts, prepared, length):
    folder = tmp_path_factory.mktemp("packing")
    (folder / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    prepare(Corpus([folder / "a.jsonl"]), folder / "out", "bytes", prepared, val_fraction=0, shard_bytes=600)
    dataset = Dataset(folder / "out", "train", length)
    samples = dataset.samples(range(len(dataset)))
    assert samples.tokens[samples.real].tolist() == expected(texts)
    assert (samples.lengths[:-1] == length).all()
    assert dataset.shard_sizes.sum() == len(dataset)


def sides(documents, fraction):
    holdout = Holdout.plan(documents, fraction)
    parts = [part for document in documents for part in holdout.split(document)]
    return ([text for name, text in parts if name == side] for side in ("train", "val"))


def test_repeated_documents_are_never_on_both_sides():
    rng = random.Random(0)
    documents = [f"document {rng.randrange(1000)} " * 5 for _ in range(5000)]
    train, val = sides(documents, 0.1)
    assert sorted(train + val) == sorted(documents)
    assert not set(train) & set(val)
    assert len(val) == pytest.approx(500, rel=0.03)


def test_one_long_file_gives_its_end():
    text = "".join(f"line {number}\n" for number in range(5000))
    [train], [val] = sides([text], 0.1)
    assert train + val == text
    assert val.startswith("line ")
    assert len(val) == pytest.approx(0.1 * len(text), rel=0.01)


def test_the_manifest_holds_the_true_counts_and_baseline(data):
    manifest, train, val = Manifest.read(data), stored(data), stored(data, "val")
    frequencies = (np.bincount(train, minlength=258) + 1) / (len(train) + 258)
    assert manifest.unigram_nats == pytest.approx(-np.log(frequencies[val]).mean())
    split = manifest.splits["val"]
    assert (split.tokens, split.documents) == (len(val), val.count(256))
    assert split.bits_per_byte(math.log(2)) == pytest.approx(len(val) / (len(val) - val.count(256)))
