"""The training loop."""

import math
import time
from pathlib import Path

import torch

from mdlm_megatron.checkpoint.folder import CheckpointInfo, step_folder
from mdlm_megatron.checkpoint.save import save_checkpoint
from mdlm_megatron.config.objectives import build_objective
from mdlm_megatron.console import Progress
from mdlm_megatron.diffusion.randomness import Draw
from mdlm_megatron.diffusion.samples import Samples
from mdlm_megatron.errors import RunError, UserError
from mdlm_megatron.inference.evaluation import evaluate
from mdlm_megatron.model.fp8 import confirm_fp8_attention
from mdlm_megatron.model.weights import initialize
from mdlm_megatron.parallel.pipeline import Pipeline, build_chunks
from mdlm_megatron.parallel.world import World
from mdlm_megatron.training.feed import feed
from mdlm_megatron.training.fp8 import held_scales, prime, restore_scales
from mdlm_megatron.training.optimizer import Optimizer
from mdlm_megatron.training.preflight import Run
from mdlm_megatron.training.report import Report
from mdlm_megatron.training.schedule import learning_rate


class Trainer:
    """One rank's side of a run."""

    def __init__(self, run: Run, world: World) -> None:
        self.run, self.world, self.config = run, world, run.config
        config, data = run.config, run.data
        if len(set(world.gather(run.done_steps))) > 1:
            raise UserError(f"the ranks see different checkpoints in run.dir={config.run.dir}; use a shared folder")
        share = config.train.global_batch // world.dp_size
        self.slots = range(world.dp_rank * share, (world.dp_rank + 1) * share)
        self.stream = data.open_train(config.run.seed, config.train.global_batch, self.slots, data.origin())
        self.val, vocabulary = data.open_val(), data.vocabulary
        self.objective = build_objective(config.objective, vocabulary)
        self.chunks = chunks = build_chunks(
            world,
            config.model,
            vocabulary,
            run.kernels,
            recompute=config.train.recompute,
            head_chunk=config.train.head_chunk,
        )
        if not (run.resume or run.init_from):
            for chunk in chunks:
                initialize(chunk, config.run.seed, config.model.init_std)
        self.optimizer = Optimizer(world, chunks, config.optimizer)
        if run.resume:
            self.optimizer.resume(run.resume.path, run.done_steps)
        elif run.init_from:
            self.optimizer.load_weights(run.init_from.load)
        self.pipeline = Pipeline(world, self.optimizer.wrapped, run.kernels)
        self.report = Report(run, vocabulary.size) if world.rank == 0 else None
        if run.kernels.fp8:
            self._start_fp8()

    def _start_fp8(self) -> None:
        count, resume = self.config.train.micro_batch or 1, self.run.resume
        samples = Samples.of(torch.zeros(count, self.run.data.seq_len, dtype=torch.long))
        prime(self.pipeline, self.objective.batch(samples, Draw(self.config.run.seed, 0, range(count), count)))
        resumed = not resume or all(self.world.gather(restore_scales(self.world, self.chunks, resume.path)))
        if self.report and self.run.kernels.fp8_attention:
            self.report.note("Transformer Engine confirms its FP8 attention kernel")
        if self.report and not resumed:
            self.report.note(
                "the checkpoint was saved under other FP8 settings, so the scales that it lacks start anew"
            )

    def train(self) -> None:
        config, last = self.config, self.config.train.steps
        steps = range(self.run.done_steps + 1, last + 1)
        tokens_per_step = config.train.global_batch * self.run.data.seq_len

        def is_due(every: int) -> bool:
            return step == last or (every > 0 and step % every == 0)

        clock, timed_steps = time.perf_counter(), 0
        with Progress("training", last, "step", done=steps.start - 1, shown=self.world.rank == 0) as progress:
            for step, batches in feed(config, self.stream, self.objective, self.pipeline, steps):
                lr = learning_rate(config.optimizer, step, last)
                self.optimizer.zero_grad()
                totals = self.pipeline.forward_backward(batches)
                grad_norm = self.optimizer.step(lr)
                _check_finite("gradient norm", grad_norm, step)
                if step == steps.start and self.run.kernels.fp8_attention:
                    confirm_fp8_attention()
                timed_steps += 1
                status = None

                if is_due(config.log.every):
                    loss, tokens = self.world.sum_over_replicas(totals).tolist()
                    loss /= max(tokens, 1)
                    _check_finite("loss", loss, step)
                    speed = timed_steps * tokens_per_step / (time.perf_counter() - clock)
                    status = f"loss {loss:.3f}, {speed:,.0f} tokens/s"
                    if self.report:
                        self.report.step(
                            step,
                            loss=loss,
                            grad_norm=grad_norm,
                            lr=lr,
                            tokens=int(tokens),
                            tokens_per_s=speed,
                            world_size=self.world.size,
                        )
                    clock, timed_steps = time.perf_counter(), 0
                progress.advance(status=status)

                # The checkpoint comes last: once it exists, all lines of its step do.
                paused = time.perf_counter()
                if is_due(config.eval.every) and self.val is not None:
                    self._validate(step)
                if is_due(config.checkpoint.every):
                    self._save(step)
                clock += time.perf_counter() - paused

    def _validate(self, step: int) -> None:
        assert self.val is not None
        micro_batch = self.config.train.micro_batch or 1
        estimate = evaluate(self.pipeline, self.objective, self.val, micro_batch, self.config.eval.samples).mean
        _check_finite("validation bound", estimate.nelbo, step)
        if self.report:
            self.report.validation(step, estimate)

    def _save(self, step: int) -> None:
        info = CheckpointInfo(step=step, config=self.config, data_digest=self.run.data.digest)
        folder = step_folder(Path(self.config.run.dir), step)
        held = [*self.optimizer.state(), *held_scales(self.world, self.chunks)]
        save_checkpoint(folder, info, held, self.run.data.tokenizer_owner)


def _check_finite(what: str, value: float, step: int) -> None:
    if not math.isfinite(value):
        raise RunError(
            f"the {what} is {value} at step {step}; stopped without saving, so earlier checkpoints are whole. "
            "Resume with a lower optimizer.lr."
        )
