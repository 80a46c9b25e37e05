"""Layout changes speed, never results; a resumed run is the same run. All through `mdlm train`."""

import functools
import subprocess
import sys

import pytest
import torch

from tests import runs
from tests.runs import TORCHRUN, assert_same_curves, curves, records, rewound, saved_tensors

# Ten steps follow the first checkpoint. Seven samples leave the replicas uneven shares to validate.
SHORT = ("train.steps=15", "checkpoint.every=5", "eval.samples=7")
TIED = (
    "model.tie_embeddings=true",
    "data.per_document=true",
    "objective.estimator=bernoulli",
    "data.seq_len=15",
)
LAYOUTS = {
    "alone": (),
    "tp2": ("parallel.tp=2",),
    "pp2": ("parallel.pp=2",),
    "interleaved": ("parallel.pp=2", "parallel.interleave=2"),
    "dp2": ("parallel.dp=2", "train.micro_batch=2"),
    "tp2-pp2-dp2": ("parallel.tp=2", "parallel.pp=2", "parallel.dp=2", "train.micro_batch=2"),
    "accumulated": ("train.micro_batch=1", "train.recompute=full"),
    "tp2-dp2-plain": ("parallel.tp=2", "parallel.dp=2", "parallel.sequence=false", "parallel.overlap=false"),
    "interleaved-dp2": (
        "parallel.pp=2",
        "parallel.interleave=2",
        "parallel.dp=2",
        "train.recompute=attention",
    ),
}
BF16 = ("train.precision=bf16",)
MAIN = ["tp2", "pp2", "interleaved", "dp2", "tp2-pp2-dp2"]


def command(data, run_dir, *overrides):
    return runs.command(data, run_dir, *SHORT, *overrides)


def train(data, run_dir, *overrides):
    return runs.train(data, run_dir, *SHORT, *overrides)


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    @functools.cache
    def run(layout, settings):
        return train(data, tmp_path_factory.mktemp(layout), *LAYOUTS[layout], *settings)

    return run


def named(value):
    return value if isinstance(value, str) else {(): "untied", TIED: "tied", BF16: "bf16"}[value]


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        *((name, ()) for name in [*MAIN, "accumulated", "tp2-dp2-plain"]),
        ("tp2-pp2-dp2", TIED),
        ("interleaved-dp2", TIED),
    ],
    ids=named,
)
def test_a_layout_gives_the_curves_of_one_process(finished, layout, settings):
    run = finished(layout, settings)
    assert_same_curves(run, finished("alone", settings))
    assert [line["step"] for line in records(run)] == list(range(1, 16))
    assert records(run)[0]["world_size"] == 2 ** sum(item[9:] in ("tp=2", "pp=2", "dp=2") for item in LAYOUTS[layout])


@pytest.mark.parametrize(
    ("layout", "settings"),
    [*((name, ()) for name in ["alone", *MAIN]), ("interleaved-dp2", TIED), ("tp2-pp2-dp2", BF16)],
    ids=named,
)
def test_resuming_in_the_same_layout_is_exact(finished, data, tmp_path, layout, settings):
    straight = finished(layout, settings)
    resumed = train(data, rewound(straight, tmp_path / "run", 5), *LAYOUTS[layout], *settings)
    assert curves(resumed) == curves(straight)
    assert records(resumed)[:5] == records(straight)[:5]  # down to their speed, so they were not run again
    torch.testing.assert_close(saved_tensors(resumed), saved_tensors(straight), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("before", "after", "settings"),
    [
        ("tp2-pp2-dp2", "alone", ()),
        ("alone", "tp2-pp2-dp2", TIED),
        ("dp2", "interleaved", ()),
        ("interleaved-dp2", "tp2", TIED),
    ],
    ids=named,
)
def test_resuming_in_another_layout_continues_the_run(finished, data, tmp_path, before, after, settings):
    resumed = train(data, rewound(finished(before, settings), tmp_path / "run", 5), *LAYOUTS[after], *settings)
    assert records(resumed)[:5] == records(finished(before, settings))[:5]
    assert_same_curves(resumed, finished("alone", settings))


def test_bf16_stays_close_to_fp32(finished):
    assert_same_curves(finished("tp2-pp2-dp2", BF16), finished("alone", ()), rel=3e-2)
    assert curves(finished("tp2-pp2-dp2", BF16)) != curves(finished("tp2-pp2-dp2", ()))


def test_the_causal_baseline_with_three_replicas(data, tmp_path):
    settings = ("objective.name=causal", "train.global_batch=6")
    assert_same_curves(train(data, tmp_path / "3", *settings, "parallel.dp=3"), train(data, tmp_path / "1", *settings))


@pytest.mark.parametrize(
    "objective",
    [
        "objective.name=any_order objective.block_size=all,4,1 objective.prompt_share=0.5",
        "objective.name=block objective.block_size=4 objective.ar_weight=0.5",
    ],
    ids=["any_order", "block"],
)
def test_the_two_stream_objectives_keep_both_promises(data, tmp_path, objective):
    settings = (*objective.split(), "data.per_document=true")
    alone = train(data, tmp_path / "alone", *settings)
    split = train(data, tmp_path / "split", *settings, *LAYOUTS["interleaved-dp2"], *LAYOUTS["tp2-pp2-dp2"])
    assert_same_curves(split, alone)
    assert_same_curves(train(data, rewound(split, tmp_path / "moved", 5), *settings), alone)
    assert curves(train(data, rewound(alone, tmp_path / "resumed", 5), *settings)) == curves(alone)


def test_under_torchrun_dp_takes_the_ranks_that_are_left(finished, data, tmp_path):
    subprocess.run([*TORCHRUN, *command(data, tmp_path)], check=True)
    assert records(tmp_path)[0]["world_size"] == 2
    assert_same_curves(tmp_path, finished("alone", ()))


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "rel"), [("fp32", 1e-4), ("bf16", 3e-2)])
def test_a_gpu_gives_the_curves_of_a_cpu(finished, data, tmp_path, precision, rel):
    # A process of its own: this one's Megatron has been adapted to the CPU.
    arguments = command(data, tmp_path, "run.device=cuda", f"train.precision={precision}")
    subprocess.run([sys.executable, "-m", "mdlm_megatron", *arguments], check=True)
    assert_same_curves(tmp_path, finished("alone", ()), rel)
