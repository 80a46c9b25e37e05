import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mdlm_megatron import textfile
from mdlm_megatron.data.records import read_records
from mdlm_megatron.errors import UserError
from tests.data.formats import PACKED, TEXT_FORMATS, every_file, jsonl, parquet_bytes

RECORDS = [
    {"id": "007", "text": "naïve 漢字, and; more|\tyet"},
    {"id": "1e3", "text": 'one\u2028line\n\nand "another"'},
    {"id": "", "text": '"NA" '},
]


@pytest.fixture
def read(tmp_path):
    def read_file(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [record for _, record in read_records(tmp_path / name)]

    return read_file


def test_every_format_compression_and_way_of_saving_gives_the_same_records(read):
    for name, content in every_file(RECORDS):
        assert read(name, content) == RECORDS, name


CELLS = st.text('a1é"\\,;|\t\n []{}\u2028', max_size=12)


@given(st.lists(st.fixed_dictionaries({"id": CELLS.map("x".__add__), "text": CELLS}), min_size=1), st.integers(1, 30))
def test_any_records_come_back_wherever_a_chunk_ends(tmp_path_factory, records, chunk):
    folder = tmp_path_factory.mktemp("records")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(textfile, "_CHUNK", chunk)
        for name, write in TEXT_FORMATS.items():
            (folder / name).write_text("\n" + write(records))
            assert [record for _, record in read_records(folder / name)] == records, name


def test_a_long_array_on_one_line_is_read_in_stretches(read, monkeypatch):
    monkeypatch.setattr(textfile, "_CHUNK", 7)
    monkeypatch.setattr(textfile, "MAX_CHARACTERS", 200)
    records = [{"n": number * 1.5e-7, "ok": True, "text": "\U0001f98a" * (number % 5)} for number in range(2000)]
    assert read("a.json", json.dumps(records)) == records


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", 'text\nHello, world; again\n"a\nb"\n\n""\n', ["Hello, world; again", "a\nb", ""]),
        ("a.csv", ",,\nid,text,\n1,a,\n,,\nid,text\n2,b\n", ["a", "b"]),
        ("a.csv", 'id, text\n1, "a, b"\n2, c\n', ["a, b", "c"]),
        ("a.tsv", 'id\ttext\n1\t"No," she said.\n2\t5" nail\n', ['"No," she said.', '5" nail']),
        ("a.txt", '{"text": "a"}\n', ["a"]),
        ("a.json", '[]\n[{"text": "a"}]\n[{"text": "b"}]', ["a", "b"]),
    ],
)
def test_files_as_other_programs_write_them(read, name, content, texts):
    assert [record["text"] for record in read(name, content)] == texts


def test_a_pipe_is_read_as_json():
    reading, writing = os.pipe()
    os.write(writing, PACKED[".gz"](jsonl(RECORDS).encode()))
    os.close(writing)
    assert [record for _, record in read_records(Path(f"/dev/fd/{reading}"))] == RECORDS
    os.close(reading)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[\n{"a": 1},\n{"a": 2}\n{"a": 3}]', "a.json, line 4: not valid JSON (Expecting ','"),
        ("a.json", '[\n{"a": 1},\n{"a": "cut', "a.json, line 3: not valid JSON"),
        ("a.json", '[{"a": 1}', "seems cut off"),
        ("a.json", '\n[{"a": 1},\n{"a": 1, "a": 2}]', "line 3, item 2: the field 'a' appears twice"),
        ("a.json", '[{"a": 1},\n{"a":\n"é"}]'.encode("cp1252"), "line 3: byte 0xe9 is not UTF-8"),
        ("a.json", '[{"a": 1}]'.encode("utf-16-le"), "UTF-16 with no byte-order mark"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.jsonl", '{"a": 1} {"a": 2}', "line 1: not valid JSON (Extra data"),
        ("a.csv", 'a,b\n"1\n",2\n3,4,5\n', "a.csv, line 4: 3 cells, but the header has 2"),
        ("a.csv", "a,b\n1\n", "line 2: 1 cells"),
        ("a.csv", 'a,b\n1,"open\n2,x\n', "line 2: bad quoting"),
        ("a.tsv", 'a\tb\n1\t"cut', "line 2: bad quoting"),
        ("a.csv", "a,b,a\n1,2,3\n", "the column 'a' appears twice"),
        ("a.csv", "a,b\n1,é\n".encode("cp1252"), "line 2: byte 0xe9"),
        ("a.parquet", parquet_bytes(RECORDS)[:-9], "a.parquet: not Parquet, or cut off"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_broken_file_is_named_with_its_line(read, name, content, message):
    with pytest.raises(UserError) as error:
        read(name, content)
    assert message in str(error.value)


@pytest.mark.parametrize("suffix", [".gz", ".zst", ".bz2", ".xz"])
def test_an_archive_that_is_cut_off_anywhere_is_refused(read, suffix):
    packed = PACKED[suffix](jsonl(RECORDS).encode())
    for end in (0, *range(10, len(packed))):
        with pytest.raises(UserError, match=rf"a.jsonl{suffix}.*: the archive is cut off"):
            read(f"a.jsonl{suffix}", packed[:end])


@pytest.mark.parametrize("name", TEXT_FORMATS)
def test_a_record_past_the_limit_is_refused(read, monkeypatch, name):
    monkeypatch.setattr(textfile, "MAX_CHARACTERS", 100)
    with pytest.raises(UserError, match="more than 100 characters"):
        read(name, TEXT_FORMATS[name]([{"id": "1", "text": "line\n" * 30}]))
