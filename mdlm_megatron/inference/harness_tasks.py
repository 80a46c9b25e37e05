"""Finds the tasks of lm-evaluation-harness that a command names."""

import random
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.tasks import TaskManager

from mdlm_megatron.errors import UserError


def load_tasks(names: list[str], folder: Path | None, unsafe: bool) -> tuple[Any, list[Any]]:
    """The manager, and the outermost groups and tasks. Without `unsafe`, none may run what the model writes."""
    # As the harness does before it loads tasks itself: some shuffle their choices as they load.
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    names = [name.strip() for name in names]
    if folder and not folder.is_dir():
        raise UserError(f"--include-path {folder} is not a folder")
    files = [name for name in names if Path(name).is_file()]
    manager = TaskManager(include_path=folder, include_defaults=files != names)  # indexing those takes seconds
    if unknown := [name for name in names if name not in files and name not in manager.all_tasks]:
        raise UserError(f"--tasks {unknown[0]} is neither a task nor a YAML file; `lm-eval ls tasks` lists the tasks")
    try:
        loaded = manager.load(names)
    except Exception as error:  # from YAML, the task's own code, or its data set
        raise UserError(f"cannot load --tasks {','.join(names)}: {type(error).__name__}: {error}") from None
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False) and not unsafe:
            raise UserError(f"the task {name} runs code that the model writes; add --run-unsafe-code to allow that")
    groups = loaded["groups"].values()
    inner_groups = {inner.name for group in groups for inner in group.get_all_groups()}
    inner_tasks = {task.task_name for group in groups for task in group.get_all_tasks()}
    outer = [group for group in groups if group.name not in inner_groups]
    return manager, [*outer, *(task for name, task in loaded["tasks"].items() if name not in inner_tasks)]
