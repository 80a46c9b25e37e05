"""From chats to a model that answers and stops, through the commands."""

import json
import runpy
from pathlib import Path

import pytest

from mdlm_megatron.cli import main
from tests import runs

TASK = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "finetune_task.py"))
SMALL = ["run.device=cpu", "model.layers=2", "model.hidden=32", "model.heads=2", "model.ffn_hidden=64"]


def test_a_tiny_model_answers_new_prompts_and_stops_whatever_its_room(tmp_path, capsys):
    seen, unseen = TASK["questions"]("abcdefgh", 3, held_out=30, count=12_000)
    run = TASK["fine_tune"](tmp_path, seen, 40, None, [*SMALL, "train.steps=400", "optimizer.lr=1e-2"])
    assert min(TASK["shares_right"](run, unseen).values()) >= 0.9

    question, answer = unseen[0], TASK["answer"](unseen[0])
    capsys.readouterr()
    greedy = ["sample", str(run), "--length", "16", "--temperature", "0"]
    assert main([*greedy, "--chat", "--prompt", question, "--plain"]) == 0
    assert capsys.readouterr().out == answer + "\n"
    (tmp_path / "asked.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": question}]}))
    assert main([*greedy, "--input", str(tmp_path / "asked.jsonl")]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == f"{question}={answer}"


@pytest.mark.parametrize("objective", ["any_order", "block objective.block_size=4", "causal"])
def test_the_other_objectives_train_and_validate_on_answers_alone(tmp_path, capsys, objective):
    seen, _ = TASK["questions"]("abcdef", 3, held_out=1, count=500)
    settings = [*SMALL, "train.steps=20", "log.every=1", *f"objective.name={objective}".split()]
    run = TASK["fine_tune"](tmp_path, seen, 40, None, settings)
    losses = [line["loss"] for line in runs.records(run)]
    assert losses[-1] < losses[0] - 0.5
    capsys.readouterr()
    assert main(["eval", str(run), "--data", str(tmp_path / "data"), "--json"]) == 0
    held = json.loads((tmp_path / "data" / "dataset.json").read_text())["splits"]["val"]
    assert json.loads(capsys.readouterr().out)["tokens"] == held["tokens"] == held["text_bytes"] + held["documents"]
