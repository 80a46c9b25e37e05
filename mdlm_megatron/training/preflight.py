"""Everything that can be refused before a rank starts, and every `auto` made definite."""

from dataclasses import dataclass
from pathlib import Path

from mdlm_megatron.checkpoint.folder import Checkpoint, CheckpointInfo
from mdlm_megatron.checkpoint.source import ModelSource, find_model
from mdlm_megatron.config.files import RESOLVED_HEADER
from mdlm_megatron.config.kernels import Kernels, choose_kernels
from mdlm_megatron.config.layout import resolve_micro_batch, resolve_parallel, world_size
from mdlm_megatron.config.schema import Architecture, Config, Section
from mdlm_megatron.data.source import TrainingData
from mdlm_megatron.data.tokenizer import check_same_tokenizer
from mdlm_megatron.errors import UserError
from mdlm_megatron.parallel.job import Device, outer_member, resolve_device
from mdlm_megatron.parallel.platform import detect_platform
from mdlm_megatron.stored import why_not_writable


@dataclass(frozen=True)
class Run:
    """At most one of `resume` and `init_from` is set."""

    config: Config
    device: Device
    kernels: Kernels
    data: TrainingData
    resume: Checkpoint | None
    init_from: ModelSource | None

    @property
    def done_steps(self) -> int:
        return self.resume.info.step if self.resume else 0


def preflight(config: Config) -> Run:
    run_dir = Path(config.run.dir)
    _check_run_dir(run_dir)
    data = TrainingData.find(config.data)
    seq_len = data.seq_len
    config = config.replace(data=config.data.replace(seq_len=seq_len))

    resume = Checkpoint.newest(run_dir)
    init_from = None
    if config.model.init_from and not resume:
        init_from = find_model(config.model.init_from, "model.init_from=")
        init_from.check_tokenizer(data.tokenizer_owner)
    architecture: Architecture = init_from.architecture if init_from else config.model
    if resume:
        check_same_tokenizer(data.tokenizer_owner, resume.path)
        architecture = resume.info.config.model if config.model.init_from else architecture
    config = config.replace(model=config.model.replace(**dict(architecture.explicit())))
    if resume:
        _check_same_run(config, data, resume)

    member = outer_member()
    parallel = resolve_parallel(config.parallel, config.model, member.size if member else None)
    micro_batch = resolve_micro_batch(config.train, parallel, seq_len)
    _check_data_size(config, data, seq_len)

    device = resolve_device(config.run.device, 1 if member else world_size(parallel), parallel.tp)
    kernels = choose_kernels(config, detect_platform(device), seq_len)
    train = config.train.replace(micro_batch=micro_batch, precision=kernels.precision, compile=kernels.compile)
    return Run(config.replace(parallel=parallel, train=train), device, kernels, data, resume, init_from)


def _check_run_dir(run_dir: Path) -> None:
    if why := why_not_writable(run_dir):
        raise UserError(f"run.dir={run_dir} can't be written, since {why}; choose another")
    if (run_dir / CheckpointInfo.FILE).exists():
        raise UserError(f"run.dir={run_dir} is a checkpoint; use its run's folder, or model.init_from={run_dir}")
    saved, metrics = run_dir / "config.yaml", run_dir / "metrics.jsonl"
    ours = saved.is_file() and saved.read_bytes().startswith(RESOLVED_HEADER.encode())
    for path in (saved, metrics) if not Checkpoint.newest(run_dir) else (saved,):
        if path.exists() and not ours:
            raise UserError(f"the run would overwrite {path}, which no run wrote; move it, or choose another run.dir")


def _check_data_size(config: Config, data: TrainingData, seq_len: int) -> None:
    data.check_size(config.train.global_batch)
    if config.objective.name == "causal" and seq_len < 2:
        raise UserError("data.seq_len=1 leaves objective.name=causal nothing to predict; use data.seq_len=2")


def differences(config: Config, saved: Config) -> dict[str, tuple[object, object]]:
    """key -> (now, in the checkpoint)."""
    found = {}
    for name, section in config:
        before: Section = getattr(saved, name)
        for key, value in section:
            if value != getattr(before, key):
                found[f"{name}.{key}"] = value, getattr(before, key)
    return found


# With another value of these, the steps to come would not continue the steps that were taken.
_DEFINING = ("model.", "objective.", "run.seed", "data.seq_len", "data.per_document", "train.global_batch")


def _check_same_run(config: Config, data: TrainingData, checkpoint: Checkpoint) -> None:
    saved, run_dir = checkpoint.info, config.run.dir
    elsewhere = f"or choose a new run.dir (model.init_from={run_dir} starts it from these weights)"
    changed = {key: pair for key, pair in differences(config, saved.config).items() if key.startswith(_DEFINING)}
    if changed:
        what = "model" if any(key.startswith("model.") for key in changed) else "run"
        now, before = (" ".join(f"{key}={pair[side]}" for key, pair in changed.items()) for side in (0, 1))
        raise UserError(f"run.dir={run_dir} holds a different {what}: you ask for {now}; use {before}, {elsewhere}")
    if data.digest != saved.data_digest:
        raise UserError(
            f"data.path={config.data.path} is not the data that run.dir={run_dir} was trained on; "
            f"use what was prepared in {saved.config.data.path}, {elsewhere}"
        )
    # A checkpoint in the middle of a run is no end for it: that step was not decayed to, nor validated.
    fewest = saved.step if saved.step == saved.config.train.steps else saved.step + 1
    if config.train.steps < fewest:
        raise UserError(
            f"train.steps={config.train.steps}, but run.dir={run_dir} is already at step {saved.step}; "
            f"use train.steps={fewest} or more, or a new run.dir"
        )
