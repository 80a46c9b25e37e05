"""The sharded head beside Megatron's output layer and cross-entropy, forward and backward, on one device."""

from argparse import Namespace

import measure
import torch

from mdlm_megatron.config.schema import Architecture, ParallelConfig
from mdlm_megatron.diffusion.mdlm import MDLM
from mdlm_megatron.diffusion.randomness import Draw
from mdlm_megatron.diffusion.samples import Samples
from mdlm_megatron.parallel.job import Device, Member, resolve_device
from mdlm_megatron.parallel.launch import launch

SAMPLES = 8


def benchmark(member: Member, device: Device, options: Namespace) -> None:
    from megatron.core.tensor_parallel import ColumnParallelLinear, vocab_parallel_cross_entropy

    from mdlm_megatron.model.head import default_chunk, sharded_head, weighted_cross_entropy
    from mdlm_megatron.model.softmax import VocabShard
    from mdlm_megatron.model.spec import transformer_config
    from mdlm_megatron.parallel.world import join

    with join(member, ParallelConfig(), device) as world:
        on_gpu, size, tp = device == "cuda", options.vocabulary, world.groups.tp
        config = transformer_config(Architecture(hidden=options.hidden), bf16=on_gpu)
        layer = ColumnParallelLinear(
            options.hidden, size, config=config, init_method=config.init_method, bias=False, tp_group=tp
        )
        torch.nn.init.normal_(layer.weight, std=0.02)
        clean = torch.randint(size - 1, (SAMPLES, options.tokens // SAMPLES))
        batch = MDLM(size - 1).batch(Samples.of(clean), Draw(0, 1, range(SAMPLES), SAMPLES)).to(world.device)
        clean = clean.to(world.device)
        hidden = torch.randn(*clean.shape, options.hidden).to(layer.weight).requires_grad_()
        chunk = options.chunk or default_chunk(world.device)

        def finish(loss: torch.Tensor) -> float:
            loss.backward()
            hidden.grad = layer.weight.grad = None
            return loss.item()

        def dense() -> float:
            losses = vocab_parallel_cross_entropy(layer(hidden)[0], clean, tp_group=tp)
            return finish((losses.flatten()[batch.rows] * batch.weights).sum())

        def sharded() -> float:
            rows, shard = hidden.flatten(0, 1).index_select(0, batch.rows), VocabShard(size, size - 1, 0, tp)
            row_loss = weighted_cross_entropy(batch.weights)
            return finish(
                sharded_head(rows, layer.weight, batch.targets, shard, row_loss, chunk=chunk, fused=on_gpu).loss
            )

        works: dict[str, measure.Work] = {
            "Megatron's layer and cross-entropy": dense,
            "sharded head": sharded,
        }
        title = (
            f"{clean.numel()} tokens of which {len(batch.rows)} predict, hidden {options.hidden}, "
            f"vocabulary {size}, {config.params_dtype}, chunks of up to {chunk}"
        )
        results, losses = measure.compare(works, world.device, options.repeats)
        torch.testing.assert_close(*losses, rtol=1e-3, atol=0)  # they differ by the one column of the mask token
        measure.report(title, results, world.device, options.json)


if __name__ == "__main__":
    parser = measure.parser(__doc__, repeats=7)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--hidden", type=int, default=512)
    parser.add_argument("--vocabulary", type=int, default=50_304)
    parser.add_argument("--chunk", type=int)
    options = parser.parse_args()
    device = resolve_device(options.device, 1)
    launch(benchmark, 1, device, device, options)
