"""The decoders and the one-pass scorer against the literal float64 model."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mdlm_megatron.config.schema import Architecture
from mdlm_megatron.inference.canvas import Canvas
from mdlm_megatron.inference.decoding import decode
from mdlm_megatron.inference.options import Decoding
from mdlm_megatron.inference.requests import Prompt, Scored
from mdlm_megatron.inference.scoring import score_trajectories
from mdlm_megatron.inference.views import view_of
from mdlm_megatron.parallel.pipeline import Pipeline
from mdlm_megatron.vocabulary import Vocabulary
from tests import reference
from tests.inference.literal import Literal, select
from tests.ranks import loaded_chunks, on_ranks

ARCHITECTURE = Architecture(layers=2, hidden=32, heads=4, kv_heads=2, qk_norm=True, qkv_bias=True, rope_base=20)
VOCABULARY = Vocabulary(101, mask_id=64, eos_id=70)  # TP2 cuts it at the mask token
M = VOCABULARY.mask_id
PROMPTS = [[], [5], [1, 2, 3, 99, 70, 4, 8], [7, M, M, 9, M, 100], [M, 3]]
ORDERS = ["confidence", "entropy", "margin", "left_to_right", "random", "ancestral"]
STOPS = tuple(range(3, 101, 7))


def options(**asked):
    return Decoding(**{"length": 7, "decoder": "any_order", "order": "confidence"} | asked)


ANY_ORDER = [
    *(
        options(order=order, tokens_per_step=k, ties=ties, stop=stop, seed=k)
        for order in ORDERS
        for k, ties, stop in [(1, "isolated", ()), (3, "isolated", STOPS), (3, "ordered", ()), (2, "ordered", STOPS)]
    ),
    *(options(order=order, tokens_per_step=2, block_size=3) for order in ORDERS),
    options(tokens_per_step=100),
    options(length=0),
    options(threshold=0.08),
    options(threshold=0.08, defer_stop=True, stop=tuple(range(0, 101, 3)), block_size=4),
    options(order="entropy", defer_stop=True, stop=tuple(range(0, 101, 3))),
    options(temperature=0),
    options(temperature=0.6, top_k=5),
    options(temperature=1.5, top_p=0.6),
    options(top_k=1000, top_p=0.999),
    options(top_k=20, top_p=0.5, order="random"),
]
OTHERS = [
    *(
        options(decoder=decoder, order=order, tokens_per_step=k, block_size=size, stop=stop)
        for decoder in ("mdlm", "block")
        for order, k, size, stop in [("confidence", 1, 3, ()), ("ancestral", 2, 4, STOPS), ("margin", 2, "all", ())]
    ),
    options(decoder="causal", order="left_to_right", stop=STOPS),
]


def build(world, architecture=ARCHITECTURE, vocabulary=VOCABULARY, **settings):
    weights = reference.random_weights(architecture, vocabulary.size)
    return Pipeline(
        world, loaded_chunks(world, architecture, vocabulary, weights, **{"head_chunk": 8} | settings)
    ), weights


def run(pipeline, prompts, asked, vocabulary=VOCABULARY, causal_context=False):
    canvas = Canvas([Prompt(i, np.array(p, np.int64)) for i, p in enumerate(prompts)], asked, vocabulary)
    return decode(pipeline, canvas, view_of(canvas, causal_context))


def scores(pipeline, trajectories, ties="isolated", mask_id=M):
    items = [
        Scored(0, np.array(tokens, np.int64), np.array(steps, np.int64), ties == "ordered")
        for tokens, steps in trajectories
    ]
    return score_trajectories(pipeline, items, mask_id, micro_batch=max(len(items) // 2, 1))


def check(world, cases, causal_context=False, prompts=PROMPTS):
    """Returns the largest error of the decoder and of the scorer, and how many samples stopped early."""
    pipeline, weights = build(world)
    literal = Literal(ARCHITECTURE, VOCABULARY, weights, causal_context)
    errors, stopped = [[0], [0]], 0
    for asked in cases:
        own = [prompt for prompt in prompts if asked.decoder != "causal" or M not in prompt]
        found = run(pipeline, own, asked, causal_context=causal_context)
        exact = asked.decoder == "any_order"
        scored = scores(pipeline, [(t.tokens, t.steps) for t in found], asked.ties) if exact else None
        if not world.speaks:
            continue
        for index, (prompt, ours) in enumerate(zip(own, found, strict=True)):
            tokens, steps, logprobs = literal.decode(prompt, index, asked)
            assert (ours.tokens, ours.steps) == (tokens, steps), (asked, prompt)
            errors[0] += np.abs(np.subtract(ours.logprobs, logprobs)).tolist()
            errors[1] += np.abs(np.subtract(scored[index], logprobs)).tolist() if exact else []
            stopped += -1 in steps
    [result] = filter(None, world.gather((max(errors[0]), max(errors[1]), stopped) if world.speaks else None))
    return result


@pytest.mark.parametrize("layout", [{}, {"tp": 2, "sequence": False}, {"tp": 2, "pp": 2}], ids=str)
def test_the_cached_decoder_and_the_scorer_follow_the_two_rules(layout):
    decoder_error, scorer_error, stopped = on_ranks(check, ANY_ORDER, **layout)
    print(f"decoder {decoder_error:.1e}, scorer {scorer_error:.1e}, {stopped} stopped early")
    assert max(decoder_error, scorer_error) < 1e-4
    assert stopped > 10


@pytest.mark.parametrize(("layout", "causal_context"), [({}, False), ({}, True), ({"tp": 2, "pp": 2}, True)], ids=str)
def test_the_other_decoders_equal_recomputing_everything(layout, causal_context):
    error, _, stopped = on_ranks(check, OTHERS, causal_context, **layout)
    assert error < 1e-4
    assert stopped > 0


def test_a_prompt_longer_than_a_tile():
    cases = [options(length=2), options(length=2, decoder="block", block_size=16)]
    assert max(on_ranks(check, cases, False, [list(range(60)) * 5, [1]])[:2]) < 1e-4


@pytest.mark.gpu
def test_on_a_gpu():
    assert max(on_ranks(check, ANY_ORDER + OTHERS, device="cuda")[:2]) < 1e-4


def check_random_trajectories(world):
    pipeline, weights = build(world)
    literal = Literal(ARCHITECTURE, VOCABULARY, weights)

    @settings(max_examples=40)
    @given(
        st.lists(
            st.lists(st.tuples(st.integers(0, 63), st.sampled_from([-1, 0, 1, 2, 5, 2**31])), max_size=7),
            min_size=1,
            max_size=3,
        ),
        st.sampled_from(["isolated", "ordered"]),
    )
    def holds(drawn, ties):
        trajectories = [([token for token, _ in pairs], [step for _, step in pairs]) for pairs in drawn]
        for ours, trajectory in zip(scores(pipeline, trajectories, ties), trajectories, strict=True):
            assert ours == pytest.approx(literal.logprobs(*trajectory, ties), abs=1e-4)

    holds()


def test_any_trajectory_scores_as_its_replay():
    on_ranks(check_random_trajectories)


def enumerate_and_sample(world, asked, count):
    vocabulary, architecture = Vocabulary(4, mask_id=3, eos_id=0), Architecture(layers=2, hidden=16, heads=2)
    pipeline, weights = build(world, architecture, vocabulary, head_chunk=4096)
    literal, trajectories = Literal(architecture, vocabulary, weights), []
    for tokens in itertools.product(range(3), repeat=4):
        steps = [-1] * 4
        while -1 in steps:  # the selection is deterministic, so a sequence has one trajectory
            logp, now = literal.distributions(tokens, steps, ties=asked.ties), max(*steps, 0) + 1
            for i in select([i for i in range(4) if steps[i] < 0], logp, np.zeros(4), 4, asked):
                steps[i] = now
        trajectories.append((tokens, tuple(steps)))
    logprobs = scores(pipeline, trajectories, asked.ties, mask_id=3)
    sampled = Counter((tuple(t.tokens), tuple(t.steps)) for t in run(pipeline, [[]] * count, asked, vocabulary))
    return {trajectory: math.exp(sum(row)) for trajectory, row in zip(trajectories, logprobs, strict=True)}, sampled


@pytest.mark.parametrize(("k", "ties"), [(1, "isolated"), (2, "isolated"), (2, "ordered")])
def test_all_81_sequences_sum_to_one_and_are_sampled_that_often(k, ties):
    count = 40_000
    probabilities, sampled = on_ranks(enumerate_and_sample, options(length=4, tokens_per_step=k, ties=ties), count)
    assert len(probabilities) == 81
    assert k > 1 or len({steps for _, steps in probabilities}) > 1, "the order never depended on the tokens"
    assert sum(probabilities.values()) == pytest.approx(1, abs=1e-5)
    assert set(sampled) <= set(probabilities)

    cells = np.array([(sampled[trajectory], count * p) for trajectory, p in probabilities.items()])
    rare = cells[:, 1] < 5
    cells = np.vstack([cells[~rare], cells[rare].sum(0)]) if rare.any() else cells
    statistic, freedom = (np.diff(cells)[:, 0] ** 2 / cells[:, 1]).sum(), len(cells) - 1
    p_value = torch.special.gammaincc(torch.tensor(freedom / 2), torch.tensor(statistic / 2)).item()
    print(f"sum {sum(probabilities.values()):.8f}, chi-square {statistic:.1f} on {freedom}, p = {p_value:.2f}")
    assert p_value > 0.001


def count_passes(world, asked):
    pipeline, _ = build(world)
    rows = []
    pipeline.chunks[0].register_forward_pre_hook(lambda _, arguments: rows.append(arguments[0].tokens.shape[1]))
    [found] = run(pipeline, [[1, 2, 3, 4, 5]], asked)
    return rows, found.steps


def test_a_step_takes_only_the_rows_that_it_needs():
    assert on_ranks(count_passes, options(length=6, order="random", tokens_per_step=2))[0] == [5 + 2, 4, 4]
    assert on_ranks(count_passes, options(length=4, block_size=2))[0] == [5 + 2, 2, 3, 2]
    assert on_ranks(count_passes, options(length=7, decoder="block", block_size=4))[0] == [8, 4, 4, 8, 4, 4, 4]


def test_ancestral_sampling_skips_the_steps_that_change_nothing():
    rows, steps = on_ranks(count_passes, options(length=200, decoder="mdlm", order="ancestral"))
    assert len(rows) == max(steps) == len(set(steps) - {0})
    assert len(rows) == pytest.approx(200 * (1 - 1 / math.e), abs=15)  # 200 tokens fall into 200 steps at random
