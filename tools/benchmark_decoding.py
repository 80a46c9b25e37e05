"""Cached decoding and one-pass scoring beside recomputing the whole sequence at each step, on one device.

The baseline is the same model and the same loop with no cache. It is given our head, which computes logits only for
the rows that a step asks about, so the ratios are those of the cache alone.
"""

import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import measure
import numpy as np
import torch

from mdlm_megatron.config.kernels import Kernels
from mdlm_megatron.config.schema import Architecture, ParallelConfig
from mdlm_megatron.diffusion.batch import Batch
from mdlm_megatron.diffusion.trajectory import GIVEN, UNFILLED
from mdlm_megatron.diffusion.visibility import Visibility
from mdlm_megatron.inference.canvas import Canvas, Trajectory
from mdlm_megatron.inference.options import Decoding
from mdlm_megatron.inference.requests import Prompt, Scored
from mdlm_megatron.inference.views import AnyOrderView, View
from mdlm_megatron.parallel.job import Device, Member, resolve_device
from mdlm_megatron.parallel.launch import launch
from mdlm_megatron.vocabulary import Vocabulary

if TYPE_CHECKING:
    from mdlm_megatron.parallel.pipeline import Pipeline

ARCHITECTURE = Architecture(layers=6, hidden=384, heads=6, tie_embeddings=True)
VOCABULARY = Vocabulary(50_258, mask_id=50_257, eos_id=50_256)


def whole_sequence(tokens: np.ndarray, steps: np.ndarray, asked: np.ndarray) -> Batch:
    """One row per position, filled ones first and masks after them, under the any-order rules."""
    keys, positions = torch.from_numpy(np.where(steps == UNFILLED, steps.max() + 1, steps)).sort(stable=True)
    ordered, masked, predicts = (torch.from_numpy(x).gather(1, positions) for x in (tokens, steps == UNFILLED, asked))
    end = torch.where(keys == GIVEN, torch.searchsorted(keys, keys, right=True), torch.searchsorted(keys, keys))
    return Batch.predicting(
        predicts,
        tokens=ordered.masked_fill(masked, VOCABULARY.mask_id),
        positions=positions,
        visibility=Visibility.context_and_self(end * 0, end),
        targets=ordered.masked_fill(ordered == VOCABULARY.mask_id, 0),
        weights=torch.ones(()),
        trainable=predicts.sum(1),
    )


class RecomputingView:
    slots = 0

    def __init__(self, canvas: Canvas) -> None:
        self._canvas = canvas

    def batch(self, asked: np.ndarray) -> Batch:
        return whole_sequence(self._canvas.tokens, self._canvas.steps, asked)


def replay(pipeline: "Pipeline", trajectories: list[Trajectory]) -> np.ndarray:
    tokens, steps = np.array([t.tokens for t in trajectories]), np.array([t.steps for t in trajectories])
    logprobs = np.zeros(tokens.shape)
    for step in range(1, steps.max() + 1):
        [logp] = pipeline.logp([whole_sequence(tokens, np.where(steps < step, steps, UNFILLED), steps == step)])
        logprobs[steps == step] = logp.cpu().numpy()
    return logprobs


def benchmark(member: Member, device: Device, options: Namespace) -> None:
    from mdlm_megatron.inference.decoding import decode
    from mdlm_megatron.inference.scoring import score_trajectories
    from mdlm_megatron.model.weights import initialize
    from mdlm_megatron.parallel.pipeline import Pipeline, build_chunks
    from mdlm_megatron.parallel.world import join

    random = np.random.default_rng(0)
    prompts = [Prompt(i, random.integers(50_000, size=options.prompt)) for i in range(options.batch)]
    with join(member, ParallelConfig(), device) as world:
        [model] = build_chunks(
            world, ARCHITECTURE, VOCABULARY, Kernels(precision="bf16" if device == "cuda" else "fp32")
        )
        pipeline = Pipeline(world, [initialize(model, seed=0)])
        shape = (
            f"batch {options.batch}, {options.prompt} + {options.length} tokens, "
            f"{ARCHITECTURE.parameters(VOCABULARY.size) / 1e6:.1f}M parameters"
        )

        def generate(view: Callable[[Canvas], View], decoding: Decoding) -> list[Trajectory]:
            canvas = Canvas(prompts, decoding, VOCABULARY)
            return decode(pipeline, canvas, view(canvas))

        def compare(title: str, works: dict[str, measure.Work]) -> list[Any]:
            results, outputs = measure.compare(works, world.device, options.repeats, warm_up=False)
            measure.report(f"{title}; {shape}", results, world.device, options.json)
            return outputs

        at_random = Decoding(length=options.length, decoder="any_order", order="random")
        views: dict[str, Callable[[Canvas], View]] = {"recomputing": RecomputingView, "KV cache": AnyOrderView}
        for view in views.values():  # a whole run of the baseline is too long for a warm-up
            generate(view, at_random.replace(tokens_per_step=max(options.length // 3, 1)))
        for title, decoding in (
            ("random order", at_random),
            ("confidence in blocks of 32", at_random.replace(order="confidence", block_size=32)),
        ):
            slow, fast = compare(title, {name: partial(generate, view, decoding) for name, view in views.items()})
            # Rounding may tip one draw, after which two samples part for good.
            same = sum(a.tokens == b.tokens for a, b in zip(slow, fast, strict=True))
            print(f"  {same} of {len(fast)} samples are identical", file=sys.stderr)

        items = [Scored(0, np.array(t.tokens), np.array(t.steps), ordered=False) for t in fast]
        one_pass = partial(score_trajectories, pipeline, items, VOCABULARY.mask_id, options.batch)
        slow, exact = compare("scoring", {"replaying the steps": partial(replay, pipeline, fast), "one pass": one_pass})
        print(f"  log-probabilities differ by at most {np.abs(slow - exact).max():.1e}", file=sys.stderr)


if __name__ == "__main__":
    parser = measure.parser(__doc__, repeats=1)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--length", type=int, default=256)
    options = parser.parse_args()
    device = resolve_device(options.device, 1)
    launch(benchmark, 1, device, device, options)
