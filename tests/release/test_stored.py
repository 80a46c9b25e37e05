"""What earlier releases wrote still opens, and gives the numbers that they recorded."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from mdlm_megatron import load
from mdlm_megatron.cli import main
from mdlm_megatron.config.files import load_config
from mdlm_megatron.data.dataset import Dataset
from tests.release.conftest import STORED

every_release = pytest.mark.parametrize("stored", sorted(path.name for path in STORED.glob("*/")), indirect=True)


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def spelled(tokens):
    """The documents of a stream of bytes."""
    *documents, rest = bytes(min(token, 255) for token in tokens).split(b"\xff")
    assert not rest
    return [document.decode() for document in documents]


def trained_and_given(folder):
    trained, given = [], []
    for split in ("train", "val"):
        dataset = Dataset(folder, split, 16)
        samples = dataset.samples(range(len(dataset)))
        trained += samples.tokens[samples.trainable].tolist()
        given += samples.tokens[samples.real & ~samples.trainable].tolist()
    return trained, given


@every_release
def test_prepared_text_holds_every_document(stored):
    trained, given = trained_and_given("text")
    assert sorted(spelled(trained)) == sorted(record["text"] for record in lines("text.jsonl"))
    assert not given


def test_prepared_examples_hold_every_prompt_with_its_answer(stored):
    trained, given = trained_and_given("examples")
    pairs = zip(bytes(given).decode().split("=")[:-1], filter(None, spelled(trained)), strict=True)
    assert sorted(pairs) == sorted((record["prompt"][:-1], record["completion"]) for record in lines("examples.jsonl"))


@every_release
def test_a_run_resumes_to_its_recorded_losses(stored, capsys):
    recorded = lines("run/metrics.jsonl")
    assert main(["train", "run/config.yaml", "parallel.tp=1"]) == 0
    assert "resuming after step 4" in capsys.readouterr().err
    resumed = lines("run/metrics.jsonl")
    assert [line["step"] for line in resumed] == [*range(1, 13), 12]
    for before, now in zip(recorded, resumed, strict=True):
        keys = ("val_nelbo",) if "val_nelbo" in before else ("loss", "grad_norm", "lr", "tokens")
        assert [now[key] for key in keys] == pytest.approx([before[key] for key in keys], rel=1e-4)
    assert load_config("run/config.yaml").train.steps == 12


@pytest.mark.parametrize("name", ["run", "export"])
def test_a_model_repeats_and_scores_its_recorded_sample(stored, name):
    [recorded] = lines("sample.jsonl")
    with load(name, device="cpu") as model:
        [sample], [score] = model.generate(["the "], length=8, ignore_eos=True), model.score([recorded])
    assert (sample["tokens"], sample["steps"]) == (recorded["tokens"], recorded["steps"])
    assert sample["logprobs"] == pytest.approx(recorded["logprobs"], abs=1e-4)
    assert score["logprobs"] == pytest.approx(recorded["logprobs"], abs=1e-4)


def test_a_checkpoint_exports_to_its_recorded_weights(stored):
    assert main(["export", "run", "--out", "again"]) == 0
    weights = [load_file(f"{folder}/model.safetensors") for folder in ("export", "again")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
