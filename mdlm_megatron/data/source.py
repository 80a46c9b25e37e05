"""The data of a run, as the trainer sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from mdlm_megatron.config.data import DataConfig
from mdlm_megatron.data.manifest import Manifest, SplitInfo
from mdlm_megatron.data.origin import DataOrigin
from mdlm_megatron.data.tokenizer import FOLDER, TokenizerInfo
from mdlm_megatron.errors import UserError
from mdlm_megatron.vocabulary import Vocabulary

if TYPE_CHECKING:
    from mdlm_megatron.data.dataset import Dataset
    from mdlm_megatron.diffusion.samples import Samples


@dataclass(frozen=True)
class TrainingData:
    """Found before the ranks start, and sent to them."""

    config: DataConfig
    manifest: Manifest

    @classmethod
    def find(cls, config: DataConfig) -> Self:
        return cls(config, Manifest.find(Path(config.path)))

    @property
    def seq_len(self) -> int:
        return self.config.seq_len or self.manifest.seq_len

    @property
    def digest(self) -> str:
        """Changes when the training samples or their shares do."""
        return self.manifest.splits["train"].digest

    @property
    def tokenizer_owner(self) -> Path:
        """A local folder with the tokenizer in it."""
        return Path(self.config.path)

    @property
    def vocabulary(self) -> Vocabulary:
        return TokenizerInfo.read(self.tokenizer_owner / FOLDER).vocabulary

    @property
    def val(self) -> SplitInfo | None:
        return self.manifest.splits.get("val")

    @property
    def unigram_nats(self) -> float | None:
        return self.manifest.unigram_nats

    def lines(self, samples: int) -> list[str]:
        """What a run of so many samples tells its user."""
        return [f"{self.config.path}: {samples * self.seq_len / self.manifest.splits['train'].tokens:.2f} epochs"]

    def check_size(self, global_batch: int) -> None:
        samples = self.manifest.splits["train"].samples(self.seq_len)
        if samples < global_batch:
            raise UserError(
                f"data.path={self.config.path} has {samples} training sample(s) of {self.seq_len} tokens, too few for "
                f"train.global_batch={global_batch}; use global_batch={samples} or less, a shorter "
                "data.seq_len, or more text"
            )

    def origin(self) -> DataOrigin:
        """Of a new run, and of a checkpoint that stores none."""
        return DataOrigin()

    def branched(self, saved: DataOrigin, step: int, skip_steps: int, global_batch: int) -> DataOrigin:
        """For a run that goes on after `step` of another, without the data of that one's next `skip_steps`."""
        return DataOrigin(skipped_steps=saved.skipped_steps + skip_steps)

    def open_train(self, seed: int, global_batch: int, slots: range, origin: DataOrigin) -> "TrainingStream":
        """`slots` are the ones that this rank will ask for."""
        return TrainingStream(self._open("train"), seed, global_batch, slots, origin)

    def open_val(self) -> "Dataset | None":
        return self._open("val") if self.val else None

    def _open(self, split: str) -> "Dataset":
        from mdlm_megatron.data.dataset import Dataset

        return Dataset(Path(self.config.path), split, self.seq_len, self.config.per_document)


class TrainingStream:
    def __init__(self, dataset: "Dataset", seed: int, global_batch: int, slots: range, origin: DataOrigin) -> None:
        from mdlm_megatron.data.order import SampleOrder

        self._dataset, self._origin = dataset, origin
        self._order = SampleOrder(dataset.shard_sizes, seed, global_batch, len(slots))

    def samples(self, step: int, slots: Sequence[int]) -> "Samples":
        """A function of its arguments alone. `step` counts from 1."""
        return self._dataset.samples([self._order.sample(step + self._origin.skipped_steps, slot) for slot in slots])

    def close(self) -> None:
        pass
