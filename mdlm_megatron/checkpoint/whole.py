"""Reads whole tensors from a checkpoint of any layout, one at a time, on one process and without Megatron."""

from pathlib import Path
from typing import IO, cast

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.utils import _create_file_view

from mdlm_megatron.checkpoint.index import read_index
from mdlm_megatron.errors import UserError


class WholeTensors:
    def __init__(self, folder: Path) -> None:
        self._folder, self._index = folder, read_index(folder)

    def dtype(self, name: str) -> torch.dtype:
        return self._entry(name).properties.dtype

    def read(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        entry = self._entry(name)
        if tuple(entry.size) != shape or sum(box.sizes.numel() for box in entry.chunks) != entry.size.numel():
            raise UserError(f"{self._folder / '.metadata'} is damaged: it does not hold all of {name}, {list(shape)}")
        whole = torch.empty(shape, dtype=dtype)
        for box in entry.chunks:
            place = self._index.storage_data[MetadataIndex(name, box.offsets)]
            path = self._folder / place.relative_path
            target = whole[tuple(slice(at, at + size) for at, size in zip(box.offsets, box.sizes, strict=True))]
            try:
                with path.open("rb") as file:
                    part = cast(IO[bytes], _create_file_view(file, place.offset, place.length))
                    target.copy_(torch.load(part, map_location="cpu", weights_only=True).view(box.sizes))
            except MemoryError:
                raise
            except Exception as error:  # a broken archive can raise anything
                reason = str(error).partition("\n")[0]
                raise UserError(f"cannot read {name} from {path}: {reason}") from None
        return whole

    def _entry(self, name: str) -> TensorStorageMetadata:
        entry = self._index.state_dict_metadata.get(name)
        if not isinstance(entry, TensorStorageMetadata):
            raise UserError(f"{self._folder / '.metadata'} is damaged: it lists no tensor {name}")
        return entry
