"""The real Transformer Engine. Each body runs in a new process, since its FP8 state is global."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from mdlm_megatron.checkpoint.tensors import load_tensors, model_weights, save_tensors
from mdlm_megatron.cluster import checks
from mdlm_megatron.cluster.doctor import probe_config
from mdlm_megatron.config.kernels import Kernels, choose_kernels
from mdlm_megatron.errors import RunError, UserError
from mdlm_megatron.model.fp8 import confirm_fp8_attention, scaling_state
from mdlm_megatron.model.weights import initialize
from mdlm_megatron.parallel.pipeline import Pipeline, build_chunks
from mdlm_megatron.parallel.platform import detect_platform, installed
from mdlm_megatron.training.fp8 import held_scales, prime, restore_scales
from mdlm_megatron.training.optimizer import Optimizer
from tests.ranks import on_ranks

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not installed("transformer_engine"), reason="needs Transformer Engine"),
]


def isolated(body, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(on_ranks, body, *arguments, device="cuda").result()


def setting(backend="transformer_engine", precision="fp8", objective="mdlm", recompute="none", **fp8):
    config = probe_config()
    config = config.replace(
        train=config.train.replace(backend=backend, precision=precision, recompute=recompute),
        objective=config.objective.replace(name=objective),
        fp8=config.fp8.replace(**fp8),
    )
    try:
        return config, choose_kernels(config, detect_platform("cuda"), checks.LENGTH)
    except UserError as error:
        pytest.skip(str(error))


def against_float32(world, config, kernels):
    float32, batches = checks.build(world, config, Kernels()), [checks.probe(config), checks.probe(config, 77)]
    cases = [(batch, checks.train_pass(float32, [batch])) for batch in batches]
    return checks.agreement(checks.build(world, config, kernels), cases)


@pytest.mark.parametrize(
    "asked",
    [
        {"precision": "bf16"},
        {"precision": "bf16", "objective": "causal"},
        {"attention": True},
        {"attention": True, "recompute": "full"},
        {"attention": True, "objective": "causal"},
        {"attention": False},
        {"recipe": "tensorwise"},
        {"recipe": "blockwise"},
        {"objective": "any_order"},
        {"objective": "block"},
    ],
    ids=str,
)
def test_whole_and_padded_batches_agree_with_float32(asked):
    config, kernels = setting(**asked)
    agrees, errors = isolated(against_float32, config, kernels)
    assert agrees, errors


def confirmed(world, config, kernels):
    checks.train_pass(checks.build(world, config, kernels), [checks.probe(config)])
    confirm_fp8_attention()
    return True


def test_the_confirmation_tells_fp8_attention_from_bf16():
    assert isolated(confirmed, *setting(attention=True))
    with pytest.raises(RunError, match="did not choose"):
        isolated(confirmed, *setting(attention=False))


def steps(world, config, kernels, load, save):
    """Three steps, as the trainer starts and saves them. Returns the scales and log-probabilities before and after."""
    chunks = [initialize(chunk, 0) for chunk in build_chunks(world, config.model, checks.VOCABULARY, kernels)]
    optimizer = Optimizer(world, chunks, config.optimizer)
    pipeline = Pipeline(world, optimizer.wrapped, kernels)
    batch = pipeline.fit(checks.probe(config))
    if load:
        optimizer.resume(load, 3)
    if kernels.fp8:
        prime(pipeline, checks.probe(config))
        if load:
            restore_scales(world, chunks, load)

    def snapshot():
        # Validation comes first: it must leave the scales alone.
        logp = pipeline.logp([batch])[0].tolist()
        return {name: tensor.tolist() for name, tensor in scaling_state(chunks[0])}, logp

    before = snapshot()
    for _ in range(3):
        optimizer.zero_grad()
        pipeline.forward_backward([batch])
        optimizer.step(1e-3)
    save_tensors([*optimizer.state(), *held_scales(world, chunks)], save)
    return before, snapshot()


def test_scales_resume_with_the_attentions(tmp_path_factory):
    first, second = tmp_path_factory.mktemp("first"), tmp_path_factory.mktemp("second")
    _, (saved, _) = isolated(steps, *setting(attention=True), None, first)
    (resumed, _), (later, _) = isolated(steps, *setting(attention=True), first, second)
    assert any("core_attention" in name for name in saved)
    assert resumed == saved != later


def loaded_for_inference(world, config, folder):
    chunks = build_chunks(world, config.model, checks.VOCABULARY, Kernels(precision="bf16"))
    load_tensors(model_weights(chunks), folder)
    return Pipeline(world, chunks).logp([checks.probe(config)])[0].tolist()


def test_a_checkpoint_moves_between_back_ends_and_precisions(tmp_path_factory):
    load, expected = None, None
    for backend, precision in [
        ("local", "bf16"),
        ("transformer_engine", "fp8"),
        ("transformer_engine", "bf16"),
        ("local", "bf16"),
    ]:
        config, kernels = setting(backend, precision)
        save = tmp_path_factory.mktemp(precision)
        (_, before), (_, after) = isolated(steps, config, kernels, load, save)
        assert expected is None or before == pytest.approx(expected, abs=0.15)
        assert torch.tensor(after).mean() > torch.tensor(before).mean() + 0.15
        assert isolated(loaded_for_inference, config, save) == pytest.approx(after, abs=0.15)
        load, expected = save, after
