"""Peak memory of `mdlm import` and `mdlm export` on a model with random weights, each in a process of its own.

The native checkpoint is a real one, in the boxes of a tensor-parallel run. Everything is deleted afterwards.
"""

import argparse
import math
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from mdlm_megatron.checkpoint.folder import CheckpointInfo
from mdlm_megatron.checkpoint.huggingface.names import shapes
from mdlm_megatron.config.files import load_config
from mdlm_megatron.config.schema import Config, ParallelConfig
from mdlm_megatron.data.tokenizer import FOLDER, TokenizerInfo
from mdlm_megatron.parallel.job import Member

TINY = ("model.layers=1", "model.hidden=64", "model.heads=2", "model.kv_heads=2", "model.ffn_hidden=64")


def write_checkpoint(member: Member, config: Config, owner: Path, folder: Path) -> None:
    import torch

    from mdlm_megatron.checkpoint.save import save_checkpoint
    from mdlm_megatron.checkpoint.tensors import model_weights
    from mdlm_megatron.parallel.pipeline import build_chunks
    from mdlm_megatron.parallel.world import join

    with join(member, ParallelConfig(tp=member.size), "cpu") as world, torch.no_grad():
        [model] = build_chunks(world, config.model, TokenizerInfo.read(owner / FOLDER).vocabulary)
        for parameter in model.parameters():
            parameter.uniform_(-0.03, 0.03)
        save_checkpoint(folder, CheckpointInfo(step=1, config=config, data_digest=""), model_weights([model]), owner)


def write_tokenizer(size: int, owner: Path) -> None:
    from tokenizers import Tokenizer, models

    from mdlm_megatron.data.tokenizer_setup import store_huggingface_tokenizer

    file = str(owner / "words.json")
    Tokenizer(models.WordLevel({str(word): word for word in range(size - 2)}, "0")).save(file)
    store_huggingface_tokenizer(file, owner)


def peak_gb(*arguments: object) -> float:
    """The kernel's own record of the resident set, which counts the mapped pages of files too."""
    # A child starts with the record of the process that forked it, so a small one stands in between.
    report = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
    report += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    command = [sys.executable, "-c", report, sys.executable, "-m", "mdlm_megatron", *map(str, arguments)]
    return int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout) * 1024 / 1e9


def measure(config: Config, owner: Path, shard_mb: int) -> dict[str, float]:
    from mdlm_megatron.parallel.launch import launch

    with tempfile.TemporaryDirectory(dir=owner) as scratch:
        native, exported, imported = (Path(scratch, name) for name in ("native", "exported", "imported"))
        launch(write_checkpoint, 2, "cpu", config, owner, native)
        peaks = {"export": peak_gb("export", native, "--out", exported, "--shard-mb", shard_mb)}
        shutil.rmtree(native)
        return peaks | {"import": peak_gb("import", exported, "--out", imported, "--shard-mb", shard_mb)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", default=Path(__file__).parents[1] / "configs" / "1b.yaml")
    parser.add_argument("--shard-mb", type=int, default=1000)
    parser.add_argument("--scratch", default=os.curdir, help="needs room for the model twice, in float32")
    arguments = parser.parse_args()
    config = load_config(arguments.config)
    rows = config.data.vocab_size or 258
    sizes = [4 * math.prod(shape) / 1e9 for _, shape in shapes(config.model, rows)]
    stated = max(arguments.shard_mb / 1e3, max(sizes)) + max(sizes)
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as owner:
        write_tokenizer(rows, Path(owner))
        idle = measure(load_config(arguments.config, TINY), Path(owner), arguments.shard_mb)
        peaks = measure(config, Path(owner), arguments.shard_mb)
    print(f"{config.model.parameters(rows):,} parameters, {sum(sizes):.2f} GB; the largest tensor {max(sizes):.2f} GB")
    print(f"one shard plus the largest tensor: {stated:.2f} GB")
    for name, peak in peaks.items():
        print(
            f"{name}: {peak:.2f} GB at most, {peak - idle[name]:.2f} GB above the {idle[name]:.2f} GB of a tiny model"
        )
    sys.exit(any(peak - idle[name] > stated for name, peak in peaks.items()))


if __name__ == "__main__":
    main()
