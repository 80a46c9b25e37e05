"""Megatron's layer and self-attention, where a `Batch` changes what they do."""

from typing import Any

from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.transformer_layer import TransformerLayer
from megatron.core.utils import ensure_params_ready
from torch import Tensor

from mdlm_megatron.model.attention import AttentionPlan


class Layer(TransformerLayer):
    def forward(self, hidden_states: Tensor, *, attention_bias: AttentionPlan, **others: Any) -> tuple[Tensor, None]:
        """[s, b, h] -> [s, b, h], or in the model's last layer [n, 1, h] if the plan keeps only n rows."""
        kept = attention_bias.kept_rows
        if kept is None or self.layer_number < self.config.num_layers:
            return super().forward(hidden_states, attention_bias=attention_bias, **others)
        hidden, _ = self._forward_attention(hidden_states, attention_bias=attention_bias)
        return self._forward_mlp(hidden.flatten(0, 1).index_select(0, kept)[:, None]), None


class RotarySelfAttention(SelfAttention):
    """Splits, norms and rotates the QKV projection in one function, which a GPU runs in few passes."""

    def forward_pre_attn_and_core_attn(
        self, hidden_states: Tensor, *, attention_bias: AttentionPlan, **_: Any
    ) -> Tensor:
        mixed, _sizes = self.get_query_key_value_tensors(hidden_states, split_qkv=False)
        norms = (self.q_layernorm.weight, self.k_layernorm.weight) if self.config.qk_layernorm else ()
        ensure_params_ready(norms)  # DDP would gather them in a hook on their modules, which are not called
        query, key, value = attention_bias.rotation.split(mixed, norms, self.config.layernorm_epsilon)
        recomputed = self.checkpoint_core_attention and self.training
        attend = self._checkpointed_attention_forward if recomputed else self.core_attention
        return attend(query, key, value, None, attention_bias=attention_bias)
