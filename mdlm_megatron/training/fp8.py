"""Starts an FP8 run: one pass that updates no weight, and then the saved scales."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from mdlm_megatron.checkpoint.tensors import Held, load_tensors, saved_shapes
from mdlm_megatron.diffusion.batch import Batch
from mdlm_megatron.errors import RunError
from mdlm_megatron.model.fp8 import REMEDY, confirm_fp8_attention, scaling_state
from mdlm_megatron.model.language_model import DiffusionLM
from mdlm_megatron.model.weights import Piece
from mdlm_megatron.parallel.pipeline import Pipeline
from mdlm_megatron.parallel.world import World


def prime(pipeline: Pipeline, batch: Batch) -> None:
    """`batch` must have no padding, on any rank. Its gradient is left for the caller to clear.

    A module joins the all-reduce of amaxes at its first call, so the attention must have that on every rank at once,
    which a padded batch on one of them would prevent. The pass also replaces the initial scales of 1.
    """
    try:
        pipeline.forward_backward([pipeline.fit(batch)] * pipeline.world.layout.pp)
    except ValueError as error:
        if "No dot product attention backend" not in str(error):
            raise
        raise RunError(f"Transformer Engine has no attention kernel for this run; {REMEDY}") from error
    if pipeline.kernels.fp8_attention:
        confirm_fp8_attention()


def held_scales(world: World, chunks: Sequence[DiffusionLM]) -> Iterator[Held]:
    """Amaxes are reduced over TP and DP, so one rank of each stage saves them."""
    replica = world.groups.tp.rank() + world.dp_rank
    for chunk in chunks:
        for name, tensor in scaling_state(chunk):
            shape = tuple(tensor.shape)
            yield Held(tensor.view(-1), [Piece(name, shape, (0,) * len(shape), shape, replica=replica)])


def restore_scales(world: World, chunks: Sequence[DiffusionLM], folder: Path) -> bool:
    """In place, since the quantisers hold views. False if the checkpoint lacks some, which stay as primed."""
    saved, wanted = saved_shapes(folder), list(held_scales(world, chunks))
    found = [held for held in wanted if saved.get(held.pieces[0].name) == held.pieces[0].shape]
    if found:
        load_tensors(found, folder)
    return len(found) == len(wanted)
