"""Saves and loads tensors through Megatron's distributed checkpoints, as boxes of the whole tensors.

Megatron's own forms of the optimizer state either gather it on every DP rank or fix TP and PP. Here each rank
writes the slice that it owns under the name and shape of the whole tensor, which any layout can read.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException

from mdlm_megatron.checkpoint.index import saved_shapes as saved_shapes
from mdlm_megatron.errors import RunError, UserError
from mdlm_megatron.model.language_model import DiffusionLM
from mdlm_megatron.model.weights import Piece, pieces


@dataclass(frozen=True)
class Held:
    """A flat tensor of this rank, and the boxes in it. `prefix` is empty for weights."""

    flat: Tensor
    pieces: list[Piece]
    prefix: str = ""


def model_weights(chunks: Iterable[DiffusionLM]) -> Iterator[Held]:
    for chunk in chunks:
        for parameter, parts in pieces(chunk):
            yield Held(parameter.detach().view(-1), parts)


def _sharded(held: Iterable[Held]) -> dict[str, ShardedTensor]:
    boxes = [
        ShardedTensor(
            key=item.prefix + piece.name,
            data=piece.view(item.flat),
            dtype=item.flat.dtype,
            local_shape=piece.size,
            global_shape=piece.shape,
            global_offset=piece.offset,
            axis_fragmentations=None,
            replica_id=piece.replica,
        )
        for item in held
        for piece in item.pieces
    ]
    return {str(index): box for index, box in enumerate(boxes)}


def save_tensors(held: Iterable[Held], folder: Path) -> None:
    """A collective. Torch refuses boxes that overlap or leave a gap."""
    try:
        dist_checkpointing.save(_sharded(held), str(folder), validate_access_integrity=False)
    except CheckpointException as error:  # not an Exception, and raised on every rank
        raise RunError(f"cannot write {folder}; earlier checkpoints are whole. {_cause(error)}") from None


@torch.no_grad()
def load_tensors(held: Iterable[Held], folder: Path) -> None:
    """Fills the tensors in place. What lies in no box, the vocabulary's padding, becomes zero."""
    held = list(held)
    for item in held:
        item.flat.zero_()
    saved_shapes(folder)  # torch is about to unpickle the index
    try:
        # Not `dist_checkpointing.load`, which also unpickles a state that we leave empty.
        TorchDistLoadShardedStrategy().load(_sharded(held), folder)
    except CheckpointException as error:
        raise UserError(f"the checkpoint {folder} is damaged: {_cause(error)}") from None


def _cause(error: CheckpointException) -> str:
    cause, _ = next(iter(error.failures.values()))
    return f"{type(cause).__name__}: {cause}".splitlines()[0]
