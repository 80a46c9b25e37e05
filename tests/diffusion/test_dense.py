import math
import subprocess
import sys

import pytest
import torch

from mdlm_megatron import mdlm_loss, mdlm_masked_forward_process, mdlm_rb_loss


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def test_forward_process_masks_at_rate_t_and_clamps_the_weight():
    targets, t = torch.randint(9, (4, 20_000), generator=seeded()), torch.tensor([0, 0.1, 0.5, 1])
    x_t, masked, weights = mdlm_masked_forward_process(targets, 9, t, generator=seeded(1))
    assert masked.float().mean(1).tolist() == pytest.approx(t.tolist(), abs=0.01)
    assert torch.equal(x_t, torch.where(masked, 9, targets))
    assert weights.tolist() == pytest.approx([5, 5, 2, 1])
    assert mdlm_masked_forward_process(targets, 9, t, max_weight=None)[2].tolist() == pytest.approx([0, 10, 2, 1])
    assert torch.equal(mdlm_masked_forward_process(targets, 9, t, "linear", generator=seeded(1))[0], x_t)


@pytest.mark.parametrize(
    "options",
    [
        {"t": torch.full((2, 1), 0.5)},
        {"t": torch.tensor(0.5)},
        {"t": torch.tensor([0.5, 1.1])},
        {"t": torch.tensor([-0.1, 0.5])},
        {"t": torch.tensor([0.5, math.nan])},
        {"alpha_schedule": "cosine"},
        {"max_weight": 0},
    ],
)
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        mdlm_masked_forward_process(torch.zeros(2, 3, dtype=torch.long), 1, **options)


@pytest.mark.parametrize("normalize", ["masked", "tokens"])
def test_loss_and_gradient_equal_a_float64_loop(normalize):
    logits = torch.randn(3, 4, 6, generator=seeded()).requires_grad_()
    targets = torch.tensor([[0, 1, -100, 2], [3, 4, 5, 0], [1, 1, 1, 1]])
    masked = torch.tensor([[1, 0, 1, 1], [0, 1, 0, 0], [0, 0, 0, 0]]).bool()
    weights = torch.tensor([2.0, 3.0, 4.0])
    logp = logits.double().log_softmax(-1)
    divisors = (2, 1) if normalize == "masked" else (3, 4)
    expected = -(2 * (logp[0, 0, 0] + logp[0, 3, 2]) / divisors[0] + 3 * logp[1, 1, 4] / divisors[1]) / 3
    loss = mdlm_rb_loss(logits, targets, masked, weights, normalize=normalize)
    torch.testing.assert_close(loss, expected.float())
    torch.testing.assert_close(*(torch.autograd.grad(value, logits)[0] for value in (loss, expected)))


def test_nothing_masked_gives_a_float32_zero_with_a_gradient():
    logits = torch.zeros(2, 3, 4, dtype=torch.bfloat16, requires_grad=True)
    nothing = torch.zeros(2, 3, dtype=torch.bool)
    loss = mdlm_rb_loss(logits, nothing.long(), nothing, torch.tensor([math.inf, 1]))
    loss.backward()
    assert (loss.item(), loss.dtype) == (0, torch.float32)
    assert not logits.grad.any()


@pytest.mark.parametrize(
    ("options", "expected"), [({}, 1 + math.log(5)), ({"max_weight": None, "normalize": "tokens"}, 1)]
)
def test_a_uniform_denoiser_scores_log_v_without_the_mask_token(options, expected):
    targets, t = torch.zeros(500, 1000, dtype=torch.long), (torch.arange(500) + 0.5) / 500
    loss = mdlm_loss(lambda x: torch.zeros(*x.shape, 5), targets, 4, t, generator=seeded(), **options)
    assert loss.item() == pytest.approx(expected * math.log(4), rel=0.01)


def test_the_denoiser_gets_tokens_it_can_embed():
    embedding = torch.nn.Embedding(5, 5)
    loss = mdlm_loss(embedding, torch.tensor([[1, -100, -100]]), 4, torch.ones(1))
    torch.testing.assert_close(loss, -embedding.weight[4, :4].log_softmax(0)[1])
    with pytest.raises(TypeError, match="callable"):
        mdlm_loss(torch.zeros(1, 3, 5), torch.zeros(1, 3, dtype=torch.long), 4)


def test_the_dense_functions_import_neither_megatron_nor_streaming():
    code = "import sys; from mdlm_megatron import mdlm_loss; print({'megatron', 'streaming'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
