"""How long a checkpoint stalls training, written in the background and not.

Each contender is a save and the steps after it. Its stall is the time that it adds to those steps alone, so it
includes what the writing thread takes from training. Its pause is the time until the first of them can begin.
"""

import statistics
import sys
import tempfile
import time
from argparse import Namespace
from functools import partial
from itertools import count
from pathlib import Path

import measure
import torch

from mdlm_megatron.checkpoint.folder import CheckpointInfo
from mdlm_megatron.config.files import typed_config
from mdlm_megatron.config.schema import CheckpointConfig
from mdlm_megatron.data.tokenizer_setup import store_tokenizer
from mdlm_megatron.diffusion.mdlm import MDLM
from mdlm_megatron.diffusion.randomness import Draw
from mdlm_megatron.diffusion.samples import Samples
from mdlm_megatron.parallel.job import Device, Member, resolve_device
from mdlm_megatron.parallel.launch import launch
from mdlm_megatron.vocabulary import Vocabulary


def benchmark(member: Member, device: Device, folder: Path, options: Namespace) -> None:
    from mdlm_megatron.checkpoint.saver import Saver
    from mdlm_megatron.model.weights import initialize
    from mdlm_megatron.parallel.pipeline import Pipeline, build_chunks
    from mdlm_megatron.parallel.world import join
    from mdlm_megatron.training.optimizer import Optimizer

    sizes = {"model.layers": options.layers, "model.hidden": options.hidden, "model.heads": options.hidden // 64}
    config, vocabulary = typed_config({"run.dir": str(folder), "data.path": "none", **sizes}), Vocabulary(258, 257, 256)
    store_tokenizer("bytes", folder, None, None)
    batch = MDLM(257).batch(Samples.of(torch.randint(256, (2, 128))), Draw(0, 1, range(2), 2))
    with join(member, config.parallel, device) as world:
        chunks = [initialize(chunk, 0) for chunk in build_chunks(world, config.model, vocabulary)]
        optimizer, numbers = Optimizer(world, chunks, config.optimizer), count(1)
        pipeline = Pipeline(world, optimizer.wrapped)
        pauses: dict[str, list[float]] = {"blocking": [], "background": []}
        savers = {name: Saver(world, folder, CheckpointConfig(background=name == "background")) for name in pauses}

        def work(name: str = "") -> None:
            if name:
                started = time.perf_counter()
                info = CheckpointInfo(step=next(numbers), config=config, data_digest="")
                savers[name].save(info, optimizer.state(), folder)
                pauses[name].append(time.perf_counter() - started)
            for _ in range(options.steps):
                optimizer.zero_grad()
                pipeline.forward_backward([batch])
                optimizer.step(1e-5)
            if name:
                savers[name].wait()

        works: dict[str, measure.Work] = {"no save": work} | {name: partial(work, name) for name in savers}
        results, _ = measure.compare(works, world.device, options.repeats)
        for saver in savers.values():
            saver.close()
    parameters = config.model.parameters(258)
    title = f"{options.steps} steps of {parameters / 1e6:.0f}M parameters, and {12 * parameters / 1e9:.2f} GB saved"
    measure.report(title, results, world.device, options.json)
    stalls = {name: results[name].median_s - results["no save"].median_s for name in savers}
    for what, times in (("stall", stalls), ("pause", {name: statistics.median(pauses[name][1:]) for name in savers})):
        blocking, background = times.values()
        print(f"  {what}: {background:.3f} s against {blocking:.3f} s ({background / blocking:.2f})", file=sys.stderr)


if __name__ == "__main__":
    parser = measure.parser(__doc__, repeats=7)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--hidden", type=int, default=768)
    parser.add_argument("--steps", type=int, default=2, help="enough to cover a save")
    parser.add_argument("--threads", type=int, default=1, help="for training; the writer needs a core of its own")
    parser.add_argument("--dir", type=Path, help="a folder on the disk to measure; default: the temporary one")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    chosen = resolve_device(arguments.device, 1)
    with tempfile.TemporaryDirectory(dir=arguments.dir) as scratch:
        launch(benchmark, 1, chosen, chosen, Path(scratch), arguments)
