"""Reads the pickled index of a distributed checkpoint without running its code, and without Megatron."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import Metadata

from mdlm_megatron.errors import RunError, UserError, may_pass


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        plain_data = (
            (module == "torch.distributed.checkpoint.metadata" and name in _INDEX_CLASSES)
            or (module, name) in _INDEX_HELPERS
            or (module == "torch" and isinstance(getattr(torch, name, None), torch.dtype))
        )
        if not plain_data:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is no part of an index")
        return super().find_class(module, name)


_INDEX_CLASSES = {
    "BytesStorageMetadata",
    "ChunkStorageMetadata",
    "Metadata",
    "MetadataIndex",
    "StorageMeta",
    "TensorProperties",
    "TensorStorageMetadata",
    "_MEM_FORMAT_ENCODING",
}
_INDEX_HELPERS = {
    ("pathlib", "PosixPath"),
    ("pathlib._local", "PosixPath"),
    ("torch", "Size"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.serialization", "_get_layout"),
}


def read_index(folder: Path) -> Metadata:
    """Refuses an index that names anything but plain data."""
    path = folder / ".metadata"
    try:
        with path.open("rb") as file:
            index = _IndexUnpickler(file).load()
    except Exception as error:  # a broken pickle can raise anything
        raise (RunError if may_pass(error) else UserError)(f"cannot read {path}: {error}") from None
    if not isinstance(index, Metadata):
        raise UserError(f"{path} is not a checkpoint's index")
    return index


def saved_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    entries = read_index(folder).state_dict_metadata
    return {name: tuple(entry.size) for name, entry in entries.items() if hasattr(entry, "size")}
