"""The `model` section."""

from typing import Annotated, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from mdlm_megatron.config.section import PathText, Section
from mdlm_megatron.errors import divisors, one_of


class Architecture(Section):
    """A Llama. The vocabulary comes from the data."""

    layers: PositiveInt = 4
    """Transformer layers."""
    hidden: PositiveInt = 128
    """Width of the residual stream."""
    heads: PositiveInt = 4
    """Query heads."""
    kv_heads: PositiveInt | None = None
    """Key and value heads. Default: as many as `heads`."""
    head_dim: PositiveInt | None = None
    """Size of a head. Default: `hidden / heads`."""
    ffn_hidden: PositiveInt | None = None
    """Width of the SwiGLU. Default: `8/3 * hidden`, rounded up to a multiple of 64."""
    qk_norm: bool = False
    """RMSNorm on each head's queries and keys."""
    qkv_bias: bool = False
    """A bias on queries, keys and values."""
    tie_embeddings: bool = False
    """The output layer uses the embedding's weights."""
    rope_base: PositiveFloat = 10_000.0
    """The base of RoPE's frequencies."""
    rope_factor: Annotated[float, Field(ge=1)] = 1.0
    """Llama 3's RoPE scaling divides the slow frequencies by this; 1 turns it off."""
    rope_original_length: PositiveInt = 8192
    """With `rope_factor`: the length over which a frequency's turns are counted."""
    rope_low_turns: PositiveFloat = 1.0
    """With `rope_factor`: a frequency with fewer turns is slow (`low_freq_factor` in Hugging Face's configs)."""
    rope_high_turns: PositiveFloat = 4.0
    """With `rope_factor`: one with more turns stays as it is (`high_freq_factor`), and those between are blended."""
    norm_eps: PositiveFloat = 1e-5
    """RMSNorm's epsilon."""

    @property
    def groups(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden // self.heads

    @property
    def ffn_size(self) -> int:
        return self.ffn_hidden or -(-self.hidden // 24) * 64

    @property
    def qkv_size(self) -> int:
        return (self.heads + 2 * self.groups) * self.head_size

    @property
    def layer_matrices(self) -> int:
        """The parameters in one layer's matrices."""
        return self.hidden * (self.qkv_size + self.heads * self.head_size + 3 * self.ffn_size)

    @property
    def layer_norms(self) -> int:
        return 2 * self.hidden + 2 * self.head_size * self.qk_norm

    def parameters(self, vocabulary_size: int) -> int:
        layer = self.layer_matrices + self.layer_norms + self.qkv_size * self.qkv_bias
        return self.layers * layer + self.hidden + vocabulary_size * self.hidden * (1 if self.tie_embeddings else 2)

    def explicit(self) -> "Architecture":
        """With the defaults worked out, so that equal models compare equal."""
        fields = {name: getattr(self, name) for name in Architecture.model_fields}
        derived = {"kv_heads": self.groups, "head_dim": self.head_size, "ffn_hidden": self.ffn_size}
        return Architecture.model_validate(fields | derived)

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.heads % self.groups:
            raise ValueError(
                f"model.kv_heads={self.groups} does not divide model.heads={self.heads}; "
                f"use kv_heads={one_of(divisors(self.heads))}"
            )
        if self.head_dim is None and self.hidden % self.heads:
            raise ValueError(
                f"model.heads={self.heads} does not divide model.hidden={self.hidden}; "
                f"use heads={one_of(divisors(self.hidden))}, or set model.head_dim"
            )
        if self.head_size % 2:
            raise ValueError(
                f"RoPE needs an even head size, not {self.head_size}; use model.head_dim={self.head_size + 1}"
            )
        if self.rope_high_turns <= self.rope_low_turns:
            raise ValueError(
                f"model.rope_high_turns={self.rope_high_turns} must be above model.rope_low_turns={self.rope_low_turns}"
            )
        return self


class ModelConfig(Architecture):
    init_from: PathText | None = None
    """A run, a checkpoint, or a Hugging Face folder or name whose weights start this run. Its architecture replaces
    the settings above."""
    init_std: PositiveFloat = 0.02
    """Deviation of the initial weights; over `sqrt(2 * layers)` for those that write to the residual."""
