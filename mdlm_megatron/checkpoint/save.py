"""Writes a checkpoint folder, which appears under its name only when every rank has finished."""

import shutil
from collections.abc import Iterable
from pathlib import Path

import torch.distributed as dist

from mdlm_megatron.checkpoint.folder import CheckpointInfo
from mdlm_megatron.checkpoint.tensors import Held, save_tensors
from mdlm_megatron.data.tokenizer import FOLDER
from mdlm_megatron.stored import publish


def save_checkpoint(folder: Path, info: CheckpointInfo, held: Iterable[Held], tokenizer_owner: Path) -> None:
    partial = folder.with_name(f".{folder.name}.partial")
    if dist.get_rank() == 0:
        for interrupted in folder.parent.glob(".step-*.partial"):
            shutil.rmtree(interrupted)
        partial.mkdir(parents=True)
    dist.barrier()
    save_tensors(held, partial)
    if dist.get_rank() == 0:
        (partial / FOLDER).mkdir()
        for file in (tokenizer_owner / FOLDER).iterdir():
            # Contents only: a read-only dataset must not make a checkpoint that can't be deleted.
            if file.is_file():
                shutil.copyfile(file, partial / FOLDER / file.name)
        info.write(partial)
        publish(partial, folder)
    dist.barrier()
