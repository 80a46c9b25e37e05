"""This rank's micro-batches for each step, built one step ahead on a thread."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched

from mdlm_megatron.config.schema import Config
from mdlm_megatron.parallel.world import World


def own_slots(config: Config, world: World) -> range:
    """Of the global batch. Every TP rank and stage of a replica builds the same batches; nothing is broadcast."""
    share = config.train.global_batch // world.dp_size
    return range(world.dp_rank * share, (world.dp_rank + 1) * share)


def micro_slots(config: Config, world: World) -> list[tuple[int, ...]]:
    return list(batched(own_slots(config, world), config.train.micro_batch or 1))


class Feed[T]:
    """Steps are taken in order, up to `last`."""

    def __init__(self, build: Callable[[int], T], last: int, world: World) -> None:
        self._build, self._last = build, last
        self._thread = ThreadPoolExecutor(1, "feed", initializer=world.use_device)
        self._upcoming: dict[int, Future[T]] = {}
        self.waited_s = 0.0

    def take(self, step: int) -> T:
        started = time.perf_counter()
        built = (self._upcoming.pop(step, None) or self._thread.submit(self._build, step)).result()
        self.waited_s += time.perf_counter() - started
        if step < self._last:
            self._upcoming[step + 1] = self._thread.submit(self._build, step + 1)
        return built

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
