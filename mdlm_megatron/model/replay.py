"""CUDA graphs for decoding steps, whose few rows take a GPU less time than Python needs to launch their kernels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from mdlm_megatron.diffusion.batch import Batch

# A graph has one shape, so steps are padded to round numbers of rows and of slots, which the ranges hide.
ROWS_STEP, _SLOTS_STEP = 8, 512
_EAGER_PASSES = 2  # the first warms up, and a shape that seldom comes is not worth a capture


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    batch: Batch
    output: Tensor


class Replays:
    """The graphs of one model and one KV cache. They share their working memory, since one runs at a time."""

    def __init__(self) -> None:
        self._seen: dict[tuple[int, ...], int] = {}
        self.graphs: dict[tuple[int, ...], _Graph] = {}

    def run(self, layers: Callable[[Batch], Tensor], batch: Batch, slots: int, device: torch.device) -> Tensor:
        """`layers(batch)`, which may read only what `_inputs` lists. The result holds until the next call."""
        batch = replace(batch, used_slots=min(batch.used_slots + -batch.used_slots % _SLOTS_STEP, slots))
        shape = (*batch.tokens.shape, batch.used_slots)
        self._seen[shape] = self._seen.get(shape, 0) + 1
        if self._seen[shape] <= _EAGER_PASSES:
            return layers(batch.to(device))
        if shape not in self.graphs:
            self.graphs[shape] = self._capture(layers, batch, device)
        captured = self.graphs[shape]
        for held, new in zip(_inputs(captured.batch), _inputs(batch), strict=True):
            held.copy_(new, non_blocking=True)
        captured.graph.replay()
        return captured.output

    def _capture(self, layers: Callable[[Batch], Tensor], batch: Batch, device: torch.device) -> _Graph:
        """Not by `torch.cuda.graph`, which collects garbage and empties the allocator's cache each time."""
        graph, held = torch.cuda.CUDAGraph(), batch.to(device)
        pool = next(iter(self.graphs.values())).graph.pool() if self.graphs else None
        with torch.cuda.stream(_capture_stream(device)):
            # Other threads go on using the GPU: the trainer's feed, its saver, and NCCL's watchdog.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                output = layers(held)
            finally:
                graph.capture_end()
        return _Graph(graph, held, output)


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for good, and used once before any capture: cuBLAS keeps a workspace for each stream."""
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        square = torch.ones(8, 8, device=device)
        torch.addmm(square[0], square, square @ square)
    stream.synchronize()
    return stream


def _inputs(batch: Batch) -> list[Tensor]:
    return [x for x in (batch.tokens, batch.positions, batch.visibility.ranges, batch.slots) if x is not None]
