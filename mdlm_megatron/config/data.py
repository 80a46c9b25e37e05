"""The `data` section."""

from pydantic import PositiveInt

from mdlm_megatron.config.section import PathText, Section, Share


class DataConfig(Section):
    path: PathText
    """A folder written by `mdlm prepare`."""
    seq_len: PositiveInt | None = None
    """Tokens per sample. Default: the length that the data was prepared with."""
    vocab_size: PositiveInt | None = None
    """For `mdlm plan`, before the data exists. Training takes the data's own, and says so if it differs."""
    per_document: bool = False
    """A token sees only its own document within a packed sample."""
    short_share: Share = 0.0
    """The share of steps that train at a uniformly random shorter length."""
