"""Checks that a model and a batch can be divided over a layout, and fills in what was left open."""

import math

from mdlm_megatron.config.schema import Architecture, ParallelConfig, TrainConfig
from mdlm_megatron.errors import UserError, divisors, one_of

_MICRO_BATCH_TOKENS = 8192


def resolve_parallel(parallel: ParallelConfig, model: Architecture, job_size: int | None) -> ParallelConfig:
    """`job_size` is the number of ranks that torchrun or srun started, if either did."""
    _check_model(parallel, model)
    replica = parallel.tp * parallel.pp
    if job_size is None:
        return parallel.replace(dp=parallel.dp or 1)
    if job_size % replica:
        raise UserError(
            f"parallel.tp={parallel.tp} x parallel.pp={parallel.pp} does not divide the job's {job_size} "
            f"ranks; start {replica * math.ceil(job_size / replica)} ranks"
        )
    if parallel.dp not in (None, job_size // replica):
        raise UserError(
            f"parallel.dp={parallel.dp} does not fit the job's {job_size} ranks; use dp={job_size // replica}"
        )
    return parallel.replace(dp=job_size // replica)


def world_size(parallel: ParallelConfig) -> int:
    return parallel.tp * parallel.pp * (parallel.dp or 1)


def _check_model(parallel: ParallelConfig, model: Architecture) -> None:
    tp, pp, chunks = parallel.tp, parallel.pp, parallel.interleave
    for name, size in (("heads", model.heads), ("kv_heads", model.groups), ("ffn_hidden", model.ffn_size)):
        if size % tp:
            fitting = divisors(math.gcd(model.groups, model.ffn_size))
            raise UserError(f"parallel.tp={tp} does not divide model.{name}={size}; use tp={one_of(fitting)}")
    if model.layers % pp:
        raise UserError(
            f"parallel.pp={pp} does not divide model.layers={model.layers}; use pp={one_of(divisors(model.layers))}"
        )
    if chunks > 1 and pp == 1:
        raise UserError(f"parallel.interleave={chunks} needs a pipeline; use interleave=1, or raise parallel.pp")
    if model.layers // pp % chunks:
        raise UserError(
            f"parallel.interleave={chunks} does not divide the {model.layers // pp} layers of a stage "
            f"(model.layers={model.layers}, parallel.pp={pp}); "
            f"use interleave={one_of(divisors(model.layers // pp))}"
        )


def resolve_micro_batch(train: TrainConfig, parallel: ParallelConfig, seq_len: int, group: int = 1) -> int:
    """In GRPO each slot of the global batch is a `group` of samples."""
    dp, pp, batch = parallel.dp or 1, parallel.pp, train.global_batch * group
    named = f"train.global_batch={train.global_batch}" + (f" x grpo.group_size={group}" if group > 1 else "")
    # The interleaved schedule runs micro-batches in rounds of one per stage.
    unit = dp * pp if parallel.interleave > 1 else dp
    layout = f"parallel.dp={dp}" + (f" x parallel.pp={pp} (interleaved)" if parallel.interleave > 1 else "")
    if batch % unit:
        raise UserError(
            f"{layout} does not divide {named}; use global_batch={unit * math.ceil(train.global_batch / unit)}"
        )
    fitting = divisors(batch // unit)
    if train.micro_batch is None:
        in_flight = 1 if pp == 1 else 4 * pp
        limit = min(_MICRO_BATCH_TOKENS // seq_len, batch // dp // in_flight)
        return max(size for size in fitting if size <= max(limit, 1))
    if train.micro_batch not in fitting:
        raise UserError(
            f"train.micro_batch={train.micro_batch} x {layout} does not divide {named}; "
            f"use micro_batch={one_of(fitting)}"
        )
    return train.micro_batch
