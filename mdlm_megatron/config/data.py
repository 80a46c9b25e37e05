"""The `data` section."""

from typing import Annotated, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from mdlm_megatron.config.section import Count, Name, PathText, Section, Share


class DataConfig(Section):
    path: str = ""
    """A folder written by `mdlm prepare`, an MDS set or a Megatron `.bin`/`.idx` pair; local, or a URL such as
    `s3://bucket/folder`. Required unless `data.mixture` is set."""
    mixture: dict[PathText, PositiveFloat] | None = None
    """Several datasets in place of `data.path`, each with its weight: `{web: 3, s3://bucket/code: 1}`."""
    seq_len: PositiveInt | None = None
    """Tokens per sample. Default: the length that the data was prepared with."""
    vocab_size: PositiveInt | None = None
    """For `mdlm plan`, before the data exists. Training takes the data's own, and says so if it differs."""
    per_document: bool = False
    """A token sees only its own document within a packed sample."""
    short_share: Share = 0.0
    """The share of steps that train at a uniformly random shorter length."""
    tokenizer: PathText | None = None
    """The tokenizer that made an MDS set or a `.bin` file, as for `mdlm prepare --tokenizer`."""
    mask_token: Name | None = None
    """With `data.tokenizer`. Default: the tokenizer's own, else a new one."""
    eos_token: Name | None = None
    """With `data.tokenizer`: the token that ends each document. Default: the tokenizer's own."""
    val_path: PathText | None = None
    """Validate on this dataset, of any format, in place of the training data's validation splits."""
    val_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share held out from the end of each MDS set, `.bin` or folder of them that has no validation split."""
    cache_dir: PathText | None = None
    """Where a node keeps downloaded and decompressed shards. Default: `mdlm-cache-UID` in the temporary folder."""
    cache_gb: PositiveFloat = 64.0
    """The most that those shards may take on one node."""
    prefetch_steps: Count = 32
    """How many steps ahead shards are fetched and verified."""
    download_retries: Count = 6
    """Further tries after a failed download, with pauses that double from 1 s up to a minute."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.path and self.mixture:
            raise ValueError(
                f"data.path={self.path} and data.mixture are both set; drop one, with data.path= or data.mixture=null"
            )
        if not self.path and not self.mixture:
            raise ValueError("data.path is not set; add data.path=PATH, or data.mixture")
        if (self.mask_token or self.eos_token) and not self.tokenizer:
            raise ValueError("data.mask_token and data.eos_token need data.tokenizer; prepared data has its own")
        if self.val_path and self.val_fraction:
            raise ValueError("data.val_path and data.val_fraction are both set; use one")
        return self

    @property
    def weights(self) -> dict[str, float]:
        return self.mixture or {self.path: 1.0}

    @property
    def name(self) -> str:
        """The setting that names the data, for messages."""
        listed = ", ".join(f"{path}: {weight:g}" for path, weight in self.weights.items())
        return f"data.mixture={{{listed}}}" if self.mixture else f"data.path={self.path}"
