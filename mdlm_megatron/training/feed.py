"""This rank's micro-batches for each step, built one step ahead on a thread."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

from mdlm_megatron.config.schema import Config
from mdlm_megatron.data.source import TrainingStream
from mdlm_megatron.diffusion.batch import Batch
from mdlm_megatron.diffusion.objective import Objective
from mdlm_megatron.diffusion.randomness import Draw
from mdlm_megatron.parallel.pipeline import Pipeline


def feed(
    config: Config, stream: TrainingStream, objective: Objective, pipeline: Pipeline, steps: range
) -> Iterator[tuple[int, list[Batch]]]:
    """Every TP rank and stage of a replica builds the same batches for itself; nothing is broadcast."""
    seed, global_batch, world = config.run.seed, config.train.global_batch, pipeline.world
    share = global_batch // world.dp_size
    own_slots = range(world.dp_rank * share, (world.dp_rank + 1) * share)

    def build(step: int) -> list[Batch]:
        batches = []
        for slots in batched(own_slots, config.train.micro_batch or share):
            draw = Draw(seed, step, slots, global_batch)
            samples = stream.samples(step, slots)
            samples = samples.sometimes_shortened(config.data.short_share, draw)
            batches.append(pipeline.fit(objective.batch(samples, draw)))
        return batches

    with ThreadPoolExecutor(1, initializer=world.use_device) as thread:
        upcoming = thread.submit(build, steps.start)
        for step in steps:
            batches = upcoming.result()
            if step + 1 in steps:
                upcoming = thread.submit(build, step + 1)
            yield step, batches
