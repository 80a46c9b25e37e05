"""The sharded head beside Megatron's output product and cross-entropy, forward and backward, on one micro-batch."""

from collections.abc import Iterator

import torch

from benchmarks.bench import Bench, random_weight
from benchmarks.measure import Comparison, Figure, compare, memory_ratio, time_ratio
from mdlm_megatron.config.schema import ObjectiveConfig
from mdlm_megatron.vocabulary import columns_per_rank


def run(bench: Bench) -> Iterator[Comparison]:
    vocabulary, width, kernels = bench.vocabulary, bench.config.model.hidden, bench.kernels
    with bench.joined() as world:
        from benchmarks.baselines import dense_logits, everywhere
        from mdlm_megatron.model.head import Prediction, default_chunk, weighted_cross_entropy
        from mdlm_megatron.model.language_model import Rows
        from mdlm_megatron.model.softmax import VocabShard

        [batch, *_], dtype = bench.batches(world, ObjectiveConfig()), bench.dtype
        dense, batch = dense_logits(everywhere(batch).to(world.device), kernels.compile), batch.to(world.device)
        weight = random_weight("head", (columns_per_rank(vocabulary.size, 1), width), world.device).to(dtype)
        hidden = torch.randn(batch.tokens.numel(), width).to(weight)
        shard = VocabShard(vocabulary.size, vocabulary.mask_id, 0, world.groups.tp)
        chunk = bench.config.train.head_chunk or default_chunk(world.device)
        leaves = hidden.requires_grad_(), weight.requires_grad_()

        def rows(chosen: torch.Tensor) -> Rows:
            return Rows(chosen, weight, shard, chunk, kernels.compile)

        def finish(prediction: Prediction) -> float:
            torch.autograd.grad(prediction.loss, leaves)
            return prediction.loss.item() / len(hidden)

        works = {
            "dense logits": lambda: finish(dense(rows(hidden))),
            "the sharded head": lambda: finish(
                rows(hidden.index_select(0, batch.rows)).predict(batch.targets, weighted_cross_entropy(batch.weights))
            ),
        }
        results, losses = compare(works, world.device, bench.repeats)
    baseline, ours = results.values()
    figures = [time_ratio("speed", baseline, ours), memory_ratio("memory", ours, baseline)]
    figures += [Figure(f"loss of {name}", loss) for name, loss in losses.items()]
    shape = f"{len(hidden):,} rows of which {len(batch.rows):,} predict, in chunks of up to {chunk:,}"
    yield Comparison(f"The head: {shape}; {bench.describe(kernels)}", results, figures)
