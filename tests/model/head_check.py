"""The sharded head against dense float64 cross-entropy, on any device."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from mdlm_megatron.model.head import sharded_head, weighted_cross_entropy
from mdlm_megatron.model.softmax import VocabShard
from tests.reference import log_probabilities

WIDTH = 16  # columns in all, so TP2 cuts between 7 and 8


@dataclass(frozen=True)
class Case:
    size: int = 13
    mask_id: int = 12
    targets: tuple = (0, 7, 8, 11, 7, 3, 8)
    chunk: int = 3
    temperature: float = 1.0
    spread: float = 1.0
    squared: bool = False


CASES = [
    Case(),  # TP2 does not divide 13, and the targets lie on both edges of both shards
    Case(size=16, mask_id=0, targets=(15, 1, 7, 8)),
    Case(mask_id=8, targets=(7, 9, 12)),
    Case(mask_id=7, targets=(6, 8, 12)),
    Case(size=5, mask_id=2, targets=(0, 4, 3)),  # rank 1 holds only padding
    Case(size=9, mask_id=8, targets=(0, 7)),  # rank 1 holds only the mask token and padding
    Case(targets=()),
    Case(targets=(8,)),
    Case(chunk=1),
    Case(chunk=100),
    Case(spread=40),
    Case(temperature=0.7, squared=True),
]


def check(case, device, group=None, fused=False, dtype=torch.float32, tolerance=2e-5):
    rank, tp = (group.rank(), group.size()) if group else (0, 1)
    random = torch.Generator().manual_seed(len(case.targets))
    targets = torch.tensor(case.targets, dtype=torch.long)
    hidden = (torch.randn(len(targets), 8, generator=random) * case.spread).to(dtype).double().requires_grad_()
    # The padding rows are not zero, so leaving them in would show.
    weight = (torch.randn(WIDTH, 8, generator=random) / 2).to(dtype).double().requires_grad_()
    weights = torch.rand(len(targets), generator=random) * 5

    distribution = log_probabilities(hidden @ weight[: case.size].T / case.temperature, case.mask_id)
    logp = distribution[torch.arange(len(targets)), targets]
    loss = (weights * logp**2).sum() if case.squared else -(weights * logp).sum()
    (0.5 * loss).backward()

    own = slice(rank * WIDTH // tp, (rank + 1) * WIDTH // tp)
    our_hidden, our_weight = (x.detach().to(device, dtype).requires_grad_() for x in (hidden, weight[own]))
    on_device = weights.to(device)
    arguments = (
        our_hidden,
        our_weight,
        targets.to(device),
        VocabShard(case.size, case.mask_id, own.start, group),
        (lambda x, rows: on_device[rows] * x**2) if case.squared else weighted_cross_entropy(on_device),
    )
    options = {"chunk": case.chunk, "temperature": case.temperature, "fused": fused}
    prediction = sharded_head(*arguments, entropy=True, **options)
    (0.5 * prediction.loss).backward()
    if group:
        dist.all_reduce(our_hidden.grad, group=group)
    with torch.no_grad():
        scored = sharded_head(*arguments, entropy=True, **options)

    assert prediction.loss.dtype == prediction.logp.dtype == torch.float32
    for ours, expected in (
        (prediction.loss, loss),
        (scored.loss, loss),
        (prediction.logp, logp),
        (prediction.entropy, torch.special.entr(distribution.exp()).sum(1)),
        (our_hidden.grad, hidden.grad),
        (our_weight.grad, weight.grad[own]),
    ):
        scale = max(1, expected.abs().max().item()) if expected.numel() else 1
        torch.testing.assert_close(
            ours.cpu().double(), expected, rtol=0, atol=tolerance * scale, msg=lambda m: f"{case}: {m}"
        )
