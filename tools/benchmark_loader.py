"""Tokens a second that one rank's loader gives, for each format, and the time to resume at a late step.

The baseline is streaming's LocalDataset, read at random with no verification. The files are in the page cache.
"""

import json
import sys
import tempfile
from functools import partial
from importlib import import_module
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from measure import Work, compare, parser, report
from streaming import LocalDataset, MDSWriter

from mdlm_megatron.config.data import DataConfig
from mdlm_megatron.data.documents import Corpus
from mdlm_megatron.data.prepare import prepare
from mdlm_megatron.data.source import TrainingData

GLOBAL_BATCH, SLOTS, MICRO_BATCH = 64, range(16), 4


def write_sets(folder: Path, tokens: int, seq_len: int) -> None:
    import_module("mdlm_megatron.parallel.preload")
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    rng = np.random.default_rng(0)
    with (folder / "text.jsonl").open("w") as file:
        for _ in range(tokens // 4000):
            print(json.dumps({"text": rng.integers(97, 123, 3999, np.uint8).tobytes().decode()}), file=file)
    prepare(Corpus([folder / "text.jsonl"]), folder / "prepared", "bytes", seq_len, val_fraction=0)
    pair = IndexedDatasetBuilder(str(folder / "pair.bin"), dtype=np.int32)
    with MDSWriter(out=str(folder / "mds"), columns={"tokens": "ndarray:int32"}, compression="zstd") as writer:
        for _ in range(tokens // seq_len):
            ids = rng.integers(0, 256, seq_len, np.int32)
            ids[-1] = 256
            writer.write({"tokens": ids})
            pair.add_document(ids, [seq_len])
    pair.finalize(str(folder / "pair.idx"))


def load(data: TrainingData, steps: range) -> None:
    """Opens the stream anew, so the time includes verifying each shard."""
    stream = data.open_train(0, GLOBAL_BATCH, SLOTS, data.origin())
    for step in steps:
        for slots in batched(SLOTS, MICRO_BATCH):
            stream.samples(step, slots)
    stream.close()


def load_with_streaming(folder: Path, samples: int) -> None:
    dataset = LocalDataset(str(folder))
    for ids in batched(np.random.default_rng(0).integers(len(dataset) - 1, size=samples).tolist(), MICRO_BATCH):
        torch.from_numpy(np.stack([dataset[index]["tokens"] for index in ids]).astype(np.int64))


def main() -> None:
    options = parser(__doc__, repeats=3)
    options.add_argument("--tokens", type=int, default=64_000_000, help="in each dataset")
    options.add_argument("--seq-len", type=int, default=4096)
    arguments = options.parse_args()
    seq_len, cpu = arguments.seq_len, torch.device("cpu")
    steps = range(1, 1 + max(arguments.tokens // (GLOBAL_BATCH * seq_len), 1))
    with tempfile.TemporaryDirectory() as name:
        write_sets(Path(name), arguments.tokens, seq_len)

        def find(**settings: Any) -> TrainingData:
            shared = {"seq_len": seq_len, "tokenizer": "bytes", "cache_dir": f"{name}/cache"}
            return TrainingData.find(DataConfig(**shared | settings))

        mixture = find(mixture={f"{name}/{kind}": 1 for kind in ("prepared", "mds", "pair")})
        cases = {
            "prepared": find(path=f"{name}/prepared"),
            "prepared, at another length": find(path=f"{name}/prepared", seq_len=seq_len + 1),
            "prepared, from the node's cache": find(path=f"file://{name}/prepared"),
            "MDS, zstd, from the node's cache": find(path=f"{name}/mds"),
            "Megatron .bin": find(path=f"{name}/pair"),
            "a mixture of the three": mixture,
        }
        samples = len(steps) * len(SLOTS)
        works: dict[str, Work] = {"LocalDataset": partial(load_with_streaming, Path(name, "prepared/train"), samples)}
        works |= {case: partial(load, data, steps) for case, data in cases.items()}
        results, _ = compare(works, cpu, arguments.repeats)
        report(f"{samples:,} samples of {seq_len} tokens", results, cpu, arguments.json)
        for case, result in results.items():
            print(f"  {case:<34} {samples * seq_len / result.median_s / 1e6:7.1f}M tokens/s", file=sys.stderr)
        resumes: dict[str, Work] = {f"step {n:,}": partial(load, mixture, range(n, n + 1)) for n in (1, 10**9)}
        report(
            "opening the mixture, and its first batch", compare(resumes, cpu, arguments.repeats)[0], cpu, arguments.json
        )


if __name__ == "__main__":
    main()
