"""Random numbers that are a function of what they are for, never of who draws them or when."""

import hashlib
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


def generator(seed: int, purpose: str, *indices: int) -> np.random.Generator:
    """An independent stream per key. Torch's CPU generator keeps only 32 bits of a seed."""
    key = repr((operator.index(seed), purpose, *map(operator.index, indices)))
    digest = hashlib.blake2b(key.encode(), digest_size=16).digest()
    return np.random.Generator(np.random.PCG64(int.from_bytes(digest, "little")))


def permutation(size: int, seed: int, purpose: str, *indices: int) -> np.ndarray:
    """Sorts uniforms, because numpy may change `Generator.permutation` between releases."""
    return np.argsort(generator(seed, purpose, *indices).random(size), kind="stable")


@dataclass(frozen=True)
class Draw:
    """The randomness of the samples in `slots` of the global batch at `step`."""

    seed: int
    step: int
    slots: Sequence[int]
    global_batch: int

    def __post_init__(self) -> None:
        if any(not 0 <= slot < self.global_batch for slot in self.slots):
            raise ValueError(f"slots {list(self.slots)} are not all in a global batch of {self.global_batch}")

    def shared(self, purpose: str) -> float:
        """One uniform for the whole step."""
        return float(generator(self.seed, purpose, self.step).random())

    def uniforms(self, purpose: str, count: int) -> Tensor:
        """[b, count] float64, independent."""
        rows = [generator(self.seed, purpose, self.step, slot).random(count) for slot in self.slots]
        return torch.from_numpy(np.stack(rows))

    def levels(self) -> Tensor:
        """[b] float64: uniform noise levels, stratified over the global batch in antithetic pairs."""
        slots = torch.tensor(list(self.slots))
        pairs = (self.global_batch + 1) // 2
        level = (self.shared("level") + (slots // 2).double() / pairs) % 1
        return torch.where(slots % 2 == 0, level, 1 - level)
