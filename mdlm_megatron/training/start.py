"""Checks a config, then trains it on as many ranks as it asks for."""

from pathlib import Path

from mdlm_megatron.checkpoint.folder import step_folder
from mdlm_megatron.config.layout import world_size
from mdlm_megatron.config.schema import Config
from mdlm_megatron.console import say
from mdlm_megatron.parallel.job import Member, is_lead
from mdlm_megatron.parallel.launch import launch
from mdlm_megatron.training.preflight import Run, preflight


def train(config: Config) -> Path:
    """Returns the last checkpoint."""
    run = preflight(config)
    if run.done_steps < config.train.steps:
        launch(_train_rank, world_size(run.config.parallel), run.device, run)
    elif is_lead():
        say(f"{config.run.dir} has finished its {run.done_steps:,} steps; raise train.steps to go on")
    return step_folder(Path(config.run.dir), config.train.steps)


def _train_rank(member: Member, run: Run) -> None:
    # Megatron takes seconds to import, so only ranks do, and only once the settings have passed.
    from mdlm_megatron.parallel.world import join
    from mdlm_megatron.training.trainer import Trainer

    with join(member, run.config.parallel, run.device) as world:
        Trainer(run, world).train()
