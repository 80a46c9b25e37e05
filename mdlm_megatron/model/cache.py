"""Keys and values of this rank's layers and heads, in slots that the batch chooses."""

from torch import Tensor

from mdlm_megatron.model.replay import Replays


class KVCache:
    """Allocated once per layer, at its first write. Keys are stored after RoPE."""

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.replays = Replays()  # they write into this cache's memory, so they live as long
        self._layers: dict[int, Tensor] = {}

    def update(self, layer: int, key: Tensor, value: Tensor, slots: Tensor, used: int) -> tuple[Tensor, Tensor]:
        """Writes key and value [b, groups/tp, s, d] at slots [b, s], and returns the first `used` slots."""
        samples, groups, _, size = key.shape
        if layer not in self._layers:
            # Zeros, since a hidden slot still enters the product with weight 0, and 0 x NaN is NaN.
            self._layers[layer] = key.new_zeros(2, samples, groups, self.slots, size)
        keys, values = self._layers[layer]
        where = slots[:, None, :, None].expand_as(key)
        keys.scatter_(2, where, key)
        values.scatter_(2, where, value)
        return keys[:, :, :used], values[:, :, :used]
