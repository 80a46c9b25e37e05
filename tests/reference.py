"""A Llama in float64, written from the definition. It shares no code with the package."""

import zlib

import torch


def shapes(a, vocabulary_size):
    d, q, kv = a.head_size, a.heads * a.head_size, a.groups * a.head_size
    found = {"model.embed_tokens.weight": (vocabulary_size, a.hidden), "model.norm.weight": (a.hidden,)}
    if not a.tie_embeddings:
        found["lm_head.weight"] = (vocabulary_size, a.hidden)
    layer = {
        "input_layernorm.weight": (a.hidden,),
        "post_attention_layernorm.weight": (a.hidden,),
        "self_attn.o_proj.weight": (a.hidden, q),
        "mlp.gate_proj.weight": (a.ffn_size, a.hidden),
        "mlp.up_proj.weight": (a.ffn_size, a.hidden),
        "mlp.down_proj.weight": (a.hidden, a.ffn_size),
    }
    for part, rows in (("q", q), ("k", kv), ("v", kv)):
        layer[f"self_attn.{part}_proj.weight"] = (rows, a.hidden)
        if a.qkv_bias:
            layer[f"self_attn.{part}_proj.bias"] = (rows,)
        if a.qk_norm and part != "v":
            layer[f"self_attn.{part}_norm.weight"] = (d,)
    return found | {f"model.layers.{i}.{name}": shape for i in range(a.layers) for name, shape in layer.items()}


def random_weights(architecture, vocabulary_size):
    """Large, and with no norm at 1 or bias at 0, so that a mix-up changes the result. Exact in float32."""
    weights = {}
    for name, shape in shapes(architecture, vocabulary_size).items():
        values = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        weights[name] = (1 + 0.3 * values if "norm" in name else 1.2 * values / shape[-1] ** 0.5).double()
    return weights


def dense_visibility(batch):
    """[b, s, s] bool, one range at a time."""
    samples, length = batch.tokens.shape
    visible = torch.ones(samples, length, length, dtype=torch.bool)
    if batch.visibility.kind != "ranges":
        return visible.tril() if batch.visibility.kind == "causal" else visible
    return dense_ranges(batch.visibility.ranges, length)


def dense_ranges(ranges, keys):
    visible = torch.zeros(*ranges.shape[:2], keys, dtype=torch.bool)
    for sample, rows in enumerate(ranges.tolist()):
        for row, (context_start, context_end, own_start, own_end) in enumerate(rows):
            visible[sample, row, context_start:context_end] = True
            visible[sample, row, own_start:own_end] = True
    return visible


def attention(q, k, v, visible):
    """q [b, heads, s, d], k and v [b, groups, keys, d], visible [b, s, keys]."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q @ k.transpose(-1, -2) / q.shape[-1] ** 0.5
    return scores.masked_fill(~visible[:, None], -torch.inf).softmax(-1) @ v


def frequency(a, exponent):
    plain = a.rope_base**-exponent
    turns = a.rope_original_length * plain / (2 * torch.pi)
    if turns > a.rope_high_turns:
        return plain
    if turns < a.rope_low_turns:
        return plain / a.rope_factor
    share = (turns - a.rope_low_turns) / (a.rope_high_turns - a.rope_low_turns)
    return share * plain + (1 - share) * plain / a.rope_factor


def logits(weights, a, tokens, positions, visible):
    """[b, s, V]."""

    def norm(x, name):
        return x / (x.square().mean(-1, keepdim=True) + a.norm_eps).sqrt() * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    half = a.head_size // 2
    frequencies = torch.tensor([frequency(a, index / half) for index in range(half)], dtype=torch.float64)
    angles = positions.double()[:, None, :, None] * frequencies

    def heads(x, layer, part):
        x = linear(x, f"{layer}.self_attn.{part}_proj").unflatten(-1, (-1, a.head_size)).transpose(1, 2)
        if part == "v":
            return x
        x = norm(x, f"{layer}.self_attn.{part}_norm") if a.qk_norm else x
        turned = torch.complex(x[..., :half], x[..., half:]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], dim=-1)

    x = weights["model.embed_tokens.weight"][tokens]
    for layer in (f"model.layers.{i}" for i in range(a.layers)):
        y = norm(x, f"{layer}.input_layernorm")
        mixed = attention(*(heads(y, layer, part) for part in "qkv"), visible)
        x = x + linear(mixed.transpose(1, 2).flatten(2), f"{layer}.self_attn.o_proj")
        y = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = linear(y, f"{layer}.mlp.gate_proj"), linear(y, f"{layer}.mlp.up_proj")
        x = x + linear(gate * gate.sigmoid() * up, f"{layer}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "model.embed_tokens" if a.tie_embeddings else "lm_head")


def log_probabilities(all_logits, mask_id):
    return all_logits.index_fill(-1, torch.tensor([mask_id]), -torch.inf).log_softmax(-1)


def batch_logp(weights, architecture, mask_id, batch):
    """[n]."""
    scores = logits(weights, architecture, batch.tokens, batch.positions, dense_visibility(batch))
    return log_probabilities(scores, mask_id).flatten(0, 1)[batch.rows, batch.targets]
