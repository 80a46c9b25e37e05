"""What the ranks do in a run directory before they train: verify where they start, and clear what is in the way."""

import shutil
from pathlib import Path

import torch.distributed as dist

from mdlm_megatron.checkpoint.folder import Checkpoint, damage, step_folders
from mdlm_megatron.checkpoint.retention import set_aside
from mdlm_megatron.console import say
from mdlm_megatron.errors import RunError, UserError
from mdlm_megatron.parallel.world import World
from mdlm_megatron.training.continuity import is_inside
from mdlm_megatron.training.preflight import Run
from mdlm_megatron.training.report import WANDB_ID


def take_over(run: Run, world: World) -> Run:
    """A collective, under the run's lock. Each rank verifies its share of a checkpoint's files."""
    run_dir = Path(run.config.run.dir)
    if len({tuple(steps) for steps in world.gather(list(step_folders(run_dir)))}) > 1:
        raise UserError(f"the ranks see different checkpoints in run.dir={run_dir}; use a shared folder")

    def check(folder: Path) -> str:
        return next(filter(None, world.gather(damage(folder, slice(world.rank, None, world.size)))), "")

    newest = Checkpoint.newest(run_dir, check)
    run = run.continuing(newest)
    # Each rank found it alone, and a live run may have saved in between.
    if len(sources := set(world.gather((source := run.resume or run.init_from) and source.path.name))) > 1:
        raise RunError(f"the ranks would start from different checkpoints, {sources}; name one, or start again")
    if run.branching and run.resume and (why := check(run.resume.path)):
        raise UserError(f"run.branch_from={run.resume.path} is damaged: {why}; name an earlier checkpoint")
    dist.barrier()
    if world.rank == 0:
        for folder, why in newest.passed_over if newest else ():
            moved = folder.rename(set_aside(run_dir, "damaged") / folder.name)
            say(f"warning: the checkpoint {folder.name} is damaged, and was moved to {moved}: {why}")
        if run.branching and run.resume:
            _roll_back(run_dir, run.resume)
    dist.barrier()
    return run


def _roll_back(run_dir: Path, source: Checkpoint) -> None:
    """What is set aside is a run directory itself."""
    inside = is_inside(source.path, run_dir)
    later = [folder for step, folder in step_folders(run_dir).items() if step > source.info.step or not inside]
    if not later:
        return
    aside = set_aside(run_dir, "rolled-back")
    (aside / "checkpoints").mkdir()
    for name in ("config.yaml", "metrics.jsonl", "samples.jsonl", WANDB_ID):
        if (run_dir / name).exists():
            shutil.copyfile(run_dir / name, aside / name)
            if name == WANDB_ID or (not inside and name != "config.yaml"):
                (run_dir / name).unlink()  # these belong to another curve
    for folder in later:
        folder.rename(aside / "checkpoints" / folder.name)
    say(f"rolled back: {len(later)} later checkpoint(s) and their metrics were moved to {aside}")
