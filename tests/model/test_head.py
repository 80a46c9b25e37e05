"""The sharded head against dense float64 cross-entropy."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mdlm_megatron.model.head import chunks, sharded_head, weighted_cross_entropy
from mdlm_megatron.model.softmax import VocabShard
from tests.model.head_check import CASES, WIDTH, Case, check
from tests.ranks import on_ranks


def check_all(world, cases, fused):
    for case in cases:
        check(case, world.device, world.groups.tp, fused)


@pytest.mark.parametrize("tp", [1, 2, 4])
def test_loss_and_gradients_equal_dense_float64(tp):
    on_ranks(check_all, CASES, False, tp=tp)


def test_the_compiled_kernels_do_too():
    on_ranks(check_all, CASES, True, tp=2)


@pytest.mark.parametrize("fused", [False, True])
def test_bf16_is_as_close_as_its_logits_allow_however_many_chunks(fused):
    check(Case(targets=(3,) * 1000, chunk=2), "cpu", fused=fused, dtype=torch.bfloat16, tolerance=1e-2)


def test_a_changing_number_of_rows_does_not_recompile():
    torch._dynamo.reset()
    check(Case(), "cpu", fused=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (0, 1, 2, 8, 16, 33):
            check(Case(targets=(1,) * rows, chunk=16), "cpu", fused=True)


@given(st.data(), st.integers(2, WIDTH), st.integers(1, 9), st.floats(0.2, 3))
def test_random_cases(data, size, chunk, temperature):
    mask_id = data.draw(st.integers(0, size - 1))
    targets = data.draw(st.lists(st.sampled_from([i for i in range(size) if i != mask_id]), max_size=12))
    check(Case(size, mask_id, tuple(targets), chunk, temperature), "cpu")


@given(st.integers(0, 500), st.integers(1, 60))
def test_chunks_cover_the_rows_longest_first(rows, limit):
    parts = [range(rows)[part] for part in chunks(rows, limit)]
    assert list(itertools.chain(*parts)) == list(range(rows))
    assert all(0 < len(part) <= len(parts[0]) <= limit for part in parts)


def test_a_second_backward_pass_is_refused_not_wrong():
    hidden, weight = torch.ones(2, 4, requires_grad=True), torch.ones(8, 4)
    row_loss = weighted_cross_entropy(torch.ones(2))
    loss = sharded_head(hidden, weight, torch.tensor([0, 1]), VocabShard(8, 7), row_loss).loss
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="only once"):
        loss.backward()
