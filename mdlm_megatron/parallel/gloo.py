"""One network thread for all of a CPU rank's gloo groups.

Megatron makes some twenty groups, and torch gives each a thread that wakes every 10 ms. With more ranks than cores,
that is a third of a job's time.
"""

from datetime import timedelta
from functools import cache
from typing import Any

from torch.distributed import distributed_c10d


@cache
def share_gloo_threads() -> None:
    """Torch takes no options for a gloo group, so this stands in for the class where torch calls it."""
    real: Any = distributed_c10d.ProcessGroupGloo
    devices: list[Any] = []

    class Sharing(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

        def __call__(cls, store: Any, rank: int, size: int, timeout: timedelta, **others: Any) -> Any:
            if not devices or any(others.values()):
                group = real(store, rank, size, timeout=timeout, **others)
                devices[:] = devices or group.options._devices  # on the interfaces that torch has chosen
                return group
            options = real._Options()
            options._devices, options._timeout, options._threads = devices, timeout, 2 * len(devices)
            return real(store, rank, size, options)

    vars(distributed_c10d)["ProcessGroupGloo"] = Sharing(real.__name__, (), {})
