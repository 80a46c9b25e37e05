"""Which sample fills a slot of the global batch at a step: a pure function, so there is no state to resume."""

from functools import lru_cache

import numpy as np

from mdlm_megatron.diffusion.randomness import permutation


class SampleOrder:
    """Each epoch shuffles the shards and the samples in each, and cuts the result into one lane per slot.

    So an epoch visits every sample once, a batch comes from all over the corpus, and a rank reads only the
    shards of its own lanes, whatever the layout. `lanes_read` is how many slots this rank asks about.
    """

    def __init__(self, shard_sizes: np.ndarray, seed: int, global_batch: int, lanes_read: int) -> None:
        self._sizes, self._seed, self._lanes = shard_sizes, seed, global_batch
        self._starts = np.cumsum(shard_sizes) - shard_sizes
        self._total = int(shard_sizes.sum())
        self._shards = lru_cache(maxsize=2)(self._shuffle_shards)
        self._within = lru_cache(maxsize=2 * lanes_read)(self._shuffle_within)

    def sample(self, step: int, slot: int) -> int:
        """`step` counts from 1."""
        epoch, visited = divmod((step - 1) * self._lanes + slot, self._total)
        depth, lane = divmod(visited, self._lanes)
        lane_length, longer_lanes = divmod(self._total, self._lanes)
        place = lane * lane_length + min(lane, longer_lanes) + depth
        shards, ends = self._shards(epoch)
        index = int(np.searchsorted(ends, place, side="right"))
        shard = int(shards[index])
        return int(self._starts[shard] + self._within(epoch, shard)[place - ends[index]])

    def _shuffle_shards(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        shards = permutation(len(self._sizes), self._seed, "shards", epoch)
        return shards, np.cumsum(self._sizes[shards])

    def _shuffle_within(self, epoch: int, shard: int) -> np.ndarray:
        return permutation(int(self._sizes[shard]), self._seed, "samples", epoch, shard).astype(np.int32)
