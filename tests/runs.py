"""Runs `mdlm train` on a very small model, and reads what it left."""

import json
import shutil
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch.distributed import checkpoint

from mdlm_megatron.cli import main

CONFIG = Path(__file__).with_name("small.yaml")
TORCHRUN = [
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"),
    *("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "mdlm_megatron"),
]


def command(data, run_dir, *overrides):
    return ["train", str(CONFIG), f"data.path={data}", f"run.dir={run_dir}", *overrides]


def train(data, run_dir, *overrides):
    assert main(command(data, run_dir, *overrides)) == 0
    return run_dir


def records(run_dir, key="loss"):
    lines = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if key in line]


def curves(run_dir):
    keys = ("loss", "grad_norm", "lr", "val_nelbo")
    return {key: [(line["step"], line[key]) for line in records(run_dir, key)] for key in keys}


def assert_same_curves(run_dir, expected_dir, rel=1e-4):
    for key, expected in curves(expected_dir).items():
        assert expected
        assert curves(run_dir)[key] == [(step, value and pytest.approx(value, rel=rel)) for step, value in expected], (
            key
        )


def rewound(run_dir, copy, step):
    """A copy of a run, as a crash soon after the checkpoint of `step` would have left it."""
    shutil.copytree(run_dir, copy)
    for folder in (copy / "checkpoints").iterdir():
        if int(folder.name.removeprefix("step-")) > step:
            shutil.rmtree(folder)
    return copy


def saved_tensors(run_dir):
    """The newest checkpoint's whole tensors, read by torch alone."""
    reader = checkpoint.FileSystemReader(max((run_dir / "checkpoints").iterdir()))
    listed = reader.read_metadata().state_dict_metadata
    tensors = {name: torch.empty(entry.size) for name, entry in listed.items() if hasattr(entry, "size")}
    with warnings.catch_warnings(action="ignore"):
        checkpoint.load(tensors, storage_reader=reader, no_dist=True)
    return tensors
