"""What a run tells its user: the lines on screen, metrics.jsonl and the resolved config. Rank 0 speaks."""

import math
from pathlib import Path

from mdlm_megatron.config.files import dump_config
from mdlm_megatron.console import say
from mdlm_megatron.inference.bound import Estimate
from mdlm_megatron.stored import write_atomically
from mdlm_megatron.training.metrics import MetricsFile
from mdlm_megatron.training.preflight import Run, differences
from mdlm_megatron.training.schedule import warmup_steps


class Report:
    def __init__(self, run: Run, vocabulary_size: int) -> None:
        self._run = run
        run_dir = Path(run.config.run.dir)
        run_dir.mkdir(parents=True, exist_ok=True)
        write_atomically(run_dir / "config.yaml", dump_config(run.config))
        self._metrics = MetricsFile(run_dir, run.done_steps)
        for line in _opening(run, vocabulary_size):
            say(line)

    def note(self, message: str) -> None:
        say(message)

    def step(self, step: int, **figures: float) -> None:
        self._metrics.add(step=step, **figures)

    def validation(self, step: int, estimate: Estimate) -> None:
        split = self._run.data.val
        assert split is not None
        bits = split.bits_per_byte(estimate.nelbo)
        self._metrics.add(
            step=step,
            val_nelbo=estimate.nelbo,
            val_stderr=estimate.stderr,
            val_bits_per_byte=bits,
            val_tokens=estimate.tokens,
        )
        baseline = split.bits_per_byte(self._run.data.unigram_nats or math.nan)
        say(
            f"step {step}: validation bound {bits:.3f} bits per byte (unigram baseline {baseline:.3f}), "
            f"{estimate.nelbo:.4f} nats per token"
        )


def _opening(run: Run, vocabulary_size: int) -> list[str]:
    config = run.config
    train, parallel = config.train, config.parallel
    lines = [
        f"{config.objective.name}: {config.model.parameters(vocabulary_size):,} parameters, "
        f"precision={train.precision} compile={str(train.compile).lower()} "
        f"tp={parallel.tp} pp={parallel.pp} dp={parallel.dp} micro_batch={train.micro_batch}",
        f"{train.steps:,} steps of {train.global_batch} x {config.data.seq_len} tokens, "
        f"{warmup_steps(config.optimizer, train.steps):,} of them warm-up, into {config.run.dir}",
        *run.data.lines(train.steps * train.global_batch),
        *run.kernels.lines,
    ]
    if config.data.vocab_size not in (None, vocabulary_size):
        lines.append(f"the vocabulary is the data's, of {vocabulary_size:,}, and not data.vocab_size")
    if run.init_from:
        lines += run.init_from.lines
    if run.resume:
        lines.append(f"resuming after step {run.done_steps} from {run.resume.path}")
        changes = differences(config, run.resume.info.config).items()
        lines += [f"  {key} changes from {before} to {now}" for key, (now, before) in changes]
    if config.objective.name in ("any_order", "block"):
        lines.append(f"validation uses block size {config.objective.block_sizes[0] or 'all'} and no given text")
    if config.data.per_document:
        lines.append("attention is per document, so the bound takes the documents' lengths as known")
    if not run.data.val:
        lines.append("the data has no validation split, so nothing is validated")
    return lines
