"""A config's training step on random tokens: tokens per second, and on an H100 its model FLOPs utilisation.

Needs no data, and no package but torch, megatron-core and the config libraries. For one H100:
    python tools/benchmark_step.py configs/1b.yaml train.global_batch=16 --precisions bf16 fp8
"""

import sys
from argparse import Namespace

import measure
import torch

from mdlm_megatron.cluster.costs import flops_per_token, peak_memory
from mdlm_megatron.cluster.plan import H100_FLOPS, data_sizes, placed
from mdlm_megatron.config.files import load_config
from mdlm_megatron.config.kernels import choose_kernels
from mdlm_megatron.config.layout import world_size
from mdlm_megatron.config.objectives import build_objective
from mdlm_megatron.config.schema import Config
from mdlm_megatron.diffusion.randomness import Draw, generator
from mdlm_megatron.diffusion.samples import Samples
from mdlm_megatron.parallel.job import Device, Member, outer_member, resolve_device
from mdlm_megatron.parallel.launch import launch
from mdlm_megatron.parallel.platform import detect_platform
from mdlm_megatron.vocabulary import Vocabulary


def benchmark(member: Member, config: Config, device: Device, options: Namespace) -> None:
    from mdlm_megatron.model.weights import initialize
    from mdlm_megatron.parallel.pipeline import Pipeline, build_chunks
    from mdlm_megatron.parallel.world import join
    from mdlm_megatron.training.fp8 import prime
    from mdlm_megatron.training.optimizer import Optimizer

    size, seq_len = data_sizes(config)
    vocabulary, train = Vocabulary(size, mask_id=size - 1, eos_id=0), config.train
    objective, count = build_objective(config.objective, vocabulary), train.micro_batch or 1
    samples = Samples.of(torch.from_numpy(generator(0, "tokens").integers(size - 1, size=(count, seq_len))))
    with join(member, config.parallel, device) as world:
        firsts = range(world.dp_rank * count, train.global_batch, world.dp_size * count)
        batches = [objective.batch(samples, Draw(0, 1, range(at, at + count), train.global_batch)) for at in firsts]

        def stepper(precision: str) -> measure.Work:
            asked = config.replace(train=train.replace(precision=precision))
            kernels = choose_kernels(asked, detect_platform(device), seq_len)
            chunks = build_chunks(
                world, config.model, vocabulary, kernels, recompute=train.recompute, head_chunk=train.head_chunk
            )
            optimizer = Optimizer(world, [initialize(chunk, 0) for chunk in chunks], config.optimizer)
            pipeline = Pipeline(world, optimizer.wrapped, kernels)
            fitted = [pipeline.fit(batch) for batch in batches]
            if kernels.fp8:
                prime(pipeline, batches[0])

            def step() -> float:
                optimizer.zero_grad()
                pipeline.forward_backward(fitted)
                return optimizer.step(1e-5)

            return step

        works = {precision: stepper(precision) for precision in options.precisions or [train.precision]}
        results, _ = measure.compare(works, world.device, options.repeats)
    if member.rank == 0:
        tokens, flops = train.global_batch * seq_len, flops_per_token(config, size, seq_len).total
        measure.report(
            f"{options.config}: a step of {tokens:,} tokens on {member.size} rank(s)",
            results,
            world.device,
            options.json,
        )
        for name, result in results.items():
            rate = tokens / result.median_s / member.size
            mfu = f", {rate * flops / H100_FLOPS:.1%} of an H100's bf16 peak" if device == "cuda" else ""
            print(
                f"  {name}: {rate:,.0f} tokens/s and {rate * flops / 1e12:.3f} TFLOP/s per rank{mfu}", file=sys.stderr
            )
        memory = peak_memory(config, size, seq_len)
        print(f"  `mdlm plan` estimates {(memory.activations + memory.head) / 1e6:.0f} MB for a step", file=sys.stderr)


if __name__ == "__main__":
    parser = measure.parser(__doc__, repeats=10)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--precisions", nargs="+", choices=["fp32", "bf16", "fp8"])
    options = parser.parse_args()
    config, member = load_config(options.config, options.overrides), outer_member()
    ranks = member.size if member else world_size(config.parallel)
    device = resolve_device(options.device, 1 if member else ranks, config.parallel.tp)
    launch(benchmark, ranks, device, placed(config, ranks, data_sizes(config)[1]), device, options)
