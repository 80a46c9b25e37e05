"""Element-wise work under torch.compile, in kernels that serve every number of rows."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

# A kernel has a variant for each model, precision and gradient mode that a process uses.
MOST_VARIANTS = 128


@cache
def _compiled(kernel: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(kernel, fullgraph=True, dynamic=False)


def run_fused(kernel: Callable[..., Any], by_row: tuple[Tensor, ...], *shared: Any) -> Any:
    """`kernel(*by_row, *shared)`, where the first axis of each of `by_row` counts the rows."""
    if len(by_row[0]) < 2:  # torch.compile would specialise on these
        return kernel(*by_row, *shared)
    for tensor in by_row:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    with torch._dynamo.config.patch(recompile_limit=MOST_VARIANTS):
        return _compiled(kernel)(*by_row, *shared)
