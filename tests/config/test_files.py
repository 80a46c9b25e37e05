from pathlib import Path

import pytest

from mdlm_megatron.config.files import dump_config, load_config
from mdlm_megatron.errors import UserError
from tools.config_reference import reference

ROOT = Path(__file__).parents[2]
CLEAN = "run:\n  dir: out\ndata:\n  path: données\ntrain:\n  steps: 1000\noptimizer:\n  lr: 0.0003\n"


@pytest.fixture
def load(tmp_path):
    def read(content, *overrides):
        path = tmp_path / "config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path, overrides)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.rstrip(),
        CLEAN.replace("0.0003", "3e-4").replace("1000", "1_000"),
        CLEAN.replace("1000", "1e3"),
        CLEAN.replace("1000", "01000"),
        CLEAN.replace("train:\n  steps", "train.steps"),
        CLEAN + "parallel:\n  # tp: 2\n",
        "---\n" + CLEAN + "model: {kv_heads: null}\n",
    ],
)
def test_ordinary_spellings_give_the_same_config(load, content):
    assert load(content) == load(CLEAN)


@pytest.mark.parametrize(
    ("value", "sizes"), [("8", (8,)), ("all", (None,)), ("[all, 32, 1]", (None, 32, 1)), ("null", (None,))]
)
def test_block_sizes(load, value, sizes):
    config = load(CLEAN + f"objective:\n  name: any_order\n  block_size: {value}\n")
    assert config.objective.block_sizes == sizes
    assert (
        load(dump_config(config)) == load(CLEAN, "objective.name=any_order", f"objective.block_size={value}") == config
    )


def test_a_config_extends_another_beside_it(load, tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base" / "a.yaml").write_text(CLEAN)
    (tmp_path / "base" / "b.yaml").write_text("extends: a.yaml\ntrain:\n  steps: 5\n  global_batch: 6\n")
    config = load("train:\n  steps: 7\nextends: base/b.yaml\n")
    assert (config.run.dir, config.train.steps, config.train.global_batch) == ("out", 7, 6)
    with pytest.raises(UserError, match="extends itself"):
        load("extends: config.yaml\n")
    with pytest.raises(UserError, match=r"cannot read .*gone\.yaml"):
        load("extends: gone.yaml\n")


def test_overrides_are_typed_by_the_schema_and_paths_stay_text(load):
    config = load(CLEAN, "run.dir=2024", "data.path=a=b #${c}", "optimizer.lr=1e-2", "train.compile=false")
    assert (config.run.dir, config.data.path) == ("2024", "a=b #${c}")
    assert (config.optimizer.lr, config.train.compile) == (0.01, False)
    assert load(dump_config(config)) == config
    assert load(CLEAN + "parallel:\n  dp: 4\n", "parallel.dp=null").parallel.dp is None


@pytest.mark.parametrize(
    ("content", "overrides", "message"),
    [
        (CLEAN, ["train.stpes=3"], "unknown setting train.stpes; did you mean train.steps"),
        (CLEAN, ["lr=3"], "did you mean optimizer.lr"),
        (CLEAN, ["train.lr=3"], "did you mean optimizer.lr"),
        (CLEAN + "paralel:\n  tp: 2\n", [], "yaml, line 10: unknown setting paralel.tp; did you mean parallel.tp"),
        (CLEAN + "  lr: 1\n", [], "yaml, line 9: optimizer.lr is set twice"),
        (CLEAN + "\tbeta1: 1\n", [], "yaml, line 9: not valid YAML"),
        ("run:\n  dir:\u00a0out\n", [], "with a plain space"),
        ("- a\n", [], "expected sections"),
        ("", [], "run.dir is not set"),
        (CLEAN, ["train.steps"], "write key=value"),
        (CLEAN, ["train.steps=0"], "train.steps=0 is not valid; it must be greater than 0"),
        (CLEAN, ["train.steps=1.5"], "train.steps=1.5 is not valid"),
        (CLEAN, ["optimizer.lr=nan"], "optimizer.lr=nan is not valid"),
        (CLEAN, ["train.precision=fp16"], "'fp32', 'bf16'"),
        (CLEAN, ["model.heads=3"], "model.heads=3 does not divide model.hidden=128; use heads=1, 2, 4,"),
        (CLEAN, ["objective.name=block", "objective.block_size=4,0"], "objective.block_size=0 is not valid"),
        (CLEAN, ["model.kv_heads=3"], "use kv_heads=1, 2 or 4"),
        (
            CLEAN,
            ["objective.name=causal", "objective.max_weight=5"],
            "objective.max_weight=5.0 has no meaning",
        ),
    ],
)
def test_mistakes_are_named(load, content, overrides, message):
    with pytest.raises(UserError, match=message):
        load(content, *overrides)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_shipped_configs_load(path):
    assert load_config(path).run.dir.startswith("runs/")


def test_the_reference_page_is_current():
    page = (ROOT / "docs" / "configuration.md").read_text()
    assert page == reference(), "run: .venv/bin/python tools/config_reference.py > docs/configuration.md"
