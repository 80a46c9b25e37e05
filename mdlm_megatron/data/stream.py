"""A rank's training samples, by step and slot."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from mdlm_megatron.data.prefetch import Prefetcher
from mdlm_megatron.data.shard_file import ShardFile
from mdlm_megatron.data.storage import Storage

if TYPE_CHECKING:
    from mdlm_megatron.data.dataset import Dataset
    from mdlm_megatron.data.mixture import MixedOrder
    from mdlm_megatron.diffusion.samples import Samples


class TrainingStream:
    def __init__(
        self,
        datasets: Mapping[str, "Dataset"],
        order: "MixedOrder",
        slots: range,
        storage: Storage,
        prefetch_steps: int,
    ) -> None:
        self._datasets, self._order, self._slots, self._storage = datasets, order, slots, storage
        self._prefetcher = Prefetcher(self._files, storage.prefetch, prefetch_steps)

    def samples(self, step: int, slots: Sequence[int]) -> "Samples":
        """A function of its arguments alone. `step` counts from 1."""
        self._prefetcher.reached(step)
        ids, rows = defaultdict(list), defaultdict(list)
        for row, slot in enumerate(slots):
            digest, sample = self._order.sample(step, slot)
            ids[digest].append(sample)
            rows[digest].append(row)
        first, *others = (self._datasets[digest].samples(own) for digest, own in ids.items())
        if not others:
            return first
        return first.joined([first, *others]).picked(np.argsort(np.concatenate(list(rows.values()))).tolist())

    def close(self) -> None:
        self._prefetcher.close()
        self._storage.close()

    def _files(self, step: int) -> Iterator[ShardFile]:
        for slot in self._slots:
            digest, sample = self._order.sample(step, slot)
            yield from self._datasets[digest].files(sample)
