"""The one decoding loop. Each step selects positions first, and then samples them.

Sampling everywhere and keeping the most confident draws would change the law of the kept tokens, and the scored
likelihood would no longer be the sampler's.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from mdlm_megatron.errors import RunError
from mdlm_megatron.inference.canvas import Canvas, Trajectory
from mdlm_megatron.inference.distribution import draw, measure
from mdlm_megatron.inference.options import CONFIDENCE_RULES, Decoding
from mdlm_megatron.inference.selection import Schedule, select_confident
from mdlm_megatron.inference.views import View
from mdlm_megatron.model.cache import KVCache
from mdlm_megatron.model.language_model import Rows
from mdlm_megatron.parallel.pipeline import Pipeline

_NOT_SELECTED = -1


def decode(
    pipeline: Pipeline,
    canvas: Canvas,
    view: View,
    watch: Callable[[Canvas], None] | None = None,
    tempered: bool = False,
) -> list[Trajectory]:
    """A collective over one replica's TP and PP ranks. Replicas don't talk, so they may finish at any step.

    The log-probabilities are the model's at temperature 1, or if `tempered` those of the policy that drew the tokens.
    """
    options = canvas.options
    schedule = None if options.order in CONFIDENCE_RULES else Schedule(canvas)
    cache = KVCache(view.slots) if view.slots else None
    uniforms = canvas.uniforms("token")
    while canvas.open.any():
        asked = schedule.select(canvas.candidates()) if schedule else canvas.candidates()
        samples, positions = np.nonzero(asked)
        readout = partial(
            _select_and_draw, samples=samples, uniforms=uniforms[asked], options=options, tempered=tempered
        )
        results = pipeline.read([pipeline.fit(view.batch(asked))], readout, cache)
        tokens, logprobs = pipeline.from_last_stage(results, (2, len(samples))).numpy()
        if not np.isfinite(logprobs).all():
            raise RunError(f"the model's logits are not finite at decoding step {canvas.step + 1}")
        chosen = tokens != _NOT_SELECTED
        canvas.fill(samples[chosen], positions[chosen], tokens[chosen].astype(np.int64), logprobs[chosen])
        if watch:
            watch(canvas)
    return [canvas.result(sample) for sample in range(len(canvas.tokens))]


def _select_and_draw(
    rows: Rows, samples: np.ndarray, uniforms: np.ndarray, options: Decoding, tempered: bool
) -> Tensor:
    """[2, n] float64: each row's token, if it was selected, and that token's log-probability."""
    device, chosen = rows.hidden.device, np.arange(len(samples))
    if options.order in CONFIDENCE_RULES:
        chosen = chosen[select_confident(samples, measure(rows, options), options)]
    index = torch.from_numpy(chosen).to(device)
    result = torch.full((2, len(samples)), _NOT_SELECTED, dtype=torch.float64, device=device)
    result[:, index] = draw(rows, rows.hidden[index], torch.from_numpy(uniforms[chosen]).to(device), options, tempered)
    return result
