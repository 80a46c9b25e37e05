"""The whole model, through Megatron's schedules and DDP, against the float64 Llama."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mdlm_megatron.config.schema import Architecture, OptimizerConfig
from mdlm_megatron.diffusion.causal import Causal
from mdlm_megatron.diffusion.mdlm import MDLM
from mdlm_megatron.diffusion.randomness import Draw
from mdlm_megatron.diffusion.samples import Samples
from mdlm_megatron.errors import UserError
from mdlm_megatron.model.language_model import DiffusionLM
from mdlm_megatron.model.spec import transformer_config
from mdlm_megatron.model.weights import Piece, initialize, pieces
from mdlm_megatron.parallel.pipeline import Pipeline, build_chunks
from mdlm_megatron.training.optimizer import Optimizer
from mdlm_megatron.vocabulary import Vocabulary
from tests import reference
from tests.ranks import loaded_chunks, on_ranks

VOCABULARY = Vocabulary(71, mask_id=64, eos_id=2)
PLAIN = Architecture(layers=4, hidden=32, heads=4, ffn_hidden=40)
FANCY = PLAIN.replace(kv_heads=2, head_dim=16, qk_norm=True, qkv_bias=True, tie_embeddings=True, rope_base=50)


def micro_batches(length):
    """Four that differ in visibility and positions, so one mistaken for another shows. One predicts nothing."""
    random = torch.Generator().manual_seed(0)
    tokens = torch.randint(VOCABULARY.size - 1, (4, 2, length), generator=random)
    tokens[tokens == VOCABULARY.mask_id] = VOCABULARY.size - 1
    tokens[:, 0, 3] = tokens[:, 1, length // 2] = VOCABULARY.eos_id
    mdlm, draw = MDLM(VOCABULARY.mask_id), Draw(0, 1, [0, 1], 2)
    documents = Samples.of(tokens[1], torch.tensor([length, length - 2])).split_at(VOCABULARY.eos_id)
    return [
        replace(
            mdlm.batch(Samples.of(tokens[0]), draw),
            positions=torch.randint(50, (2, length), generator=random),
        ),
        mdlm.batch(documents, draw),
        Causal().batch(Samples.of(tokens[2]), draw),
        mdlm.batch(Samples.of(tokens[3], torch.tensor([0, 0])), draw),
    ]


def check_gradients(world, architecture, length=10, tolerance=1e-4, options=None):
    weights = reference.random_weights(architecture, VOCABULARY.size)
    chunks = loaded_chunks(world, architecture, VOCABULARY, weights, head_chunk=7, **options or {})
    optimizer = Optimizer(world, chunks, OptimizerConfig())
    pipeline, batches = Pipeline(world, optimizer.wrapped), micro_batches(length)
    optimizer.zero_grad()
    fitted = [pipeline.fit(batch) for batch in batches]
    loss, tokens = world.sum_over_replicas(pipeline.forward_backward(fitted)).tolist()

    for weight in weights.values():
        weight.requires_grad_()
    logps = [reference.batch_logp(weights, architecture, VOCABULARY.mask_id, batch) for batch in batches]
    expected = -sum((batch.weights * logp).sum() for batch, logp in zip(batches, logps, strict=True))
    assert tokens == 6 * length - 4
    assert loss == pytest.approx(expected.item(), rel=tolerance / 10)
    (expected / tokens).backward()
    norm = math.hypot(*(weight.grad.norm() for weight in weights.values()))
    for parameter, parts in (found for chunk in chunks for found in pieces(chunk)):
        for piece in parts:
            ours, whole = piece.view(parameter.main_grad.view(-1)).cpu(), weights[piece.name].grad
            assert (ours - piece.cut(whole)).norm() <= tolerance * (whole.norm() + 0.01 * norm), piece.name
    # Three micro-batches are no whole round of an interleaved pipeline.
    for ours, logp in zip(pipeline.logp(fitted[:3]), logps, strict=False):
        torch.testing.assert_close(ours.cpu().double(), logp, rtol=0, atol=4 * tolerance)
    assert optimizer.step(1e-3) == pytest.approx(norm, rel=tolerance)


def check_architectures(world):
    check_gradients(world, PLAIN)
    check_gradients(world, FANCY, length=11)
    for recompute in ("attention", "full"):
        check_gradients(world, FANCY, options={"recompute": recompute})


@pytest.mark.parametrize(
    "layout",
    [{}, {"tp": 2}, {"tp": 2, "sequence": False}, {"pp": 4}, {"pp": 2, "interleave": 2, "tp": 2}],
    ids=str,
)
def test_loss_and_every_gradient_equal_float64(layout):
    on_ranks(check_architectures, **layout)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("length", "tolerance", "options"),
    [(300, 1e-4, {}), (10, 1e-4, {"fused": True}), (10, 8e-2, {"precision": "bf16"})],
    ids=["long", "compiled", "bf16"],
)
def test_the_other_kernels_equal_float64(length, tolerance, options, device):
    torch._dynamo.reset()
    on_ranks(check_gradients, FANCY, length, tolerance, options, device=device)


@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
def test_the_reference_is_the_model_of_transformers(family):
    import transformers

    architecture = PLAIN.replace(kv_heads=2, head_dim=16, rope_base=50, qk_norm=family == "Qwen3")
    config = getattr(transformers, f"{family}Config")(
        vocab_size=71,
        hidden_size=32,
        intermediate_size=40,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        rope_theta=50,
        rms_norm_eps=1e-5,
    )
    model, weights = (
        transformers.AutoModelForCausalLM.from_config(config),
        reference.random_weights(architecture, 71),
    )
    model.load_state_dict(weights)
    batch = micro_batches(10)[2]
    ours = reference.logits(weights, architecture, batch.tokens, batch.positions, reference.dense_visibility(batch))
    torch.testing.assert_close(model(batch.tokens).logits.double(), ours, rtol=0, atol=1e-4)


def check_information_flow(world):
    [model] = build_chunks(world, FANCY, VOCABULARY)
    initialize(model, seed=0, std=0.2)
    tokens = torch.tensor([[10, 11, 12, VOCABULARY.eos_id, 14, 15, 16, 17]])

    def prediction(objective, changed=None, per_document=False):
        """The distribution for position 1, when it and position 5 are masked."""
        clean = tokens if changed is None else tokens.index_fill(1, torch.tensor([changed]), 33)
        samples = Samples.of(clean, trainable=torch.isin(torch.arange(8), torch.tensor([1, 5]))[None])
        draw = next(d for step in range(99) if (d := Draw(0, step, [0], 1)).levels() > 0.5)
        batch = objective.batch(samples.split_at(VOCABULARY.eos_id) if per_document else samples, draw)
        assert len(batch.rows) == 2
        return model(batch, lambda rows: (rows.hidden @ rows.weight.T)[0])

    mdlm = MDLM(VOCABULARY.mask_id)
    assert (prediction(mdlm, changed=7) - prediction(mdlm)).abs().max() > 0.05
    assert torch.equal(prediction(mdlm, changed=1), prediction(mdlm))
    assert torch.equal(prediction(mdlm, changed=5), prediction(mdlm))
    assert torch.equal(prediction(mdlm, changed=7, per_document=True), prediction(mdlm, per_document=True))
    assert torch.equal(prediction(Causal(), changed=7), prediction(Causal()))


def test_later_tokens_inform_a_prediction_and_masked_ones_do_not():
    on_ranks(check_information_flow)


def check_count_and_padding(world, architecture):
    [model] = build_chunks(world, architecture, VOCABULARY)
    initialize(model, seed=0)
    counted = sum(math.prod(piece.size) for _, parts in pieces(model) for piece in parts)
    assert counted == architecture.parameters(VOCABULARY.size)
    embedding = model.embedding.word_embeddings.weight
    assert embedding[: VOCABULARY.size].std().item() == pytest.approx(0.02, rel=0.1)
    assert len(embedding) == 128
    assert not embedding[VOCABULARY.size :].any()


@pytest.mark.parametrize("architecture", [PLAIN, FANCY], ids=["plain", "fancy"])
def test_the_stated_parameter_count_is_the_built_models(architecture):
    on_ranks(check_count_and_padding, architecture)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("attention_dropout", 0.1),
        ("attn_logit_softcapping", 30.0),
        ("attention_output_gate", True),
        ("qk_l2_norm", True),
        ("calculate_per_token_loss", False),
    ],
)
def test_a_megatron_setting_that_would_be_ignored_is_refused(name, value):
    with pytest.raises(UserError, match=f"{name}={value}"):
        DiffusionLM(transformer_config(PLAIN, **{name: value}), PLAIN, VOCABULARY)


def run_on_target(world, target):
    [model] = build_chunks(world, PLAIN, VOCABULARY)
    model(Causal().batch(Samples.of(torch.tensor([[0, target]])), Draw(0, 1, [0], 1)))


@pytest.mark.parametrize("target", [-100, VOCABULARY.mask_id, VOCABULARY.size])
def test_a_target_of_probability_zero_is_refused(target):
    with pytest.raises(UserError, match=f"the target {target} is"):
        on_ranks(run_on_target, target)


@given(
    st.integers(1, 6),
    st.sampled_from([(), (1,), (5,)]),
    st.integers(0, 9),
    st.integers(0, 45),
    st.integers(0, 45),
)
def test_the_boxes_of_a_flat_range_hold_exactly_its_elements(rows, rest, first, start, end):
    whole = torch.arange(10 * math.prod(9 for _ in rest)).view(10, *(9 for _ in rest))
    piece = Piece("w", tuple(whole.shape), (2, *(3 for _ in rest)), (rows, *rest), first)
    flat = torch.full((45,), -1)
    piece.view(flat).copy_(piece.cut(whole))
    owned, boxes = flat[start:end], list(piece.within(start, end))
    assert len(boxes) <= 3
    assert all(torch.equal(box.view(owned), box.cut(whole)) for box in boxes)
    assert [x for box in boxes for x in box.view(owned).flatten().tolist()] == owned[owned >= 0].tolist()
