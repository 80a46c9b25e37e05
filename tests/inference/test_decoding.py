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
from mdlm_megatron.vocabulary import Vocabulary
from tests.inference.decoding_check import (
    ANY_ORDER,
    ARCHITECTURE,
    OTHERS,
    VOCABULARY,
    build,
    check,
    options,
    run,
    scores,
)
from tests.inference.literal import Literal, select
from tests.ranks import on_ranks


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
