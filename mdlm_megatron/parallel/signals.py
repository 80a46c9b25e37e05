"""SIGUSR1 and SIGTERM as a request to save and leave."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM)


@dataclass
class StopRequest:
    """`number` is the signal that came, or 0. `pass_on` is called with each one."""

    number: int = 0
    pass_on: Callable[[int], None] | None = None

    def _handle(self, number: int, _: object) -> None:
        self.number = number
        if self.pass_on:
            self.pass_on(number)


@contextlib.contextmanager
def stop_requests(then_ignore: bool = False) -> Iterator[StopRequest]:
    """Nested uses share one request, so a signal that comes early is not lost.

    `then_ignore` is for a process that is about to exit: a scheduler repeats its signal, and the status must survive.
    """
    outer = getattr(signal.getsignal(STOP_SIGNALS[0]), "__self__", None)
    request = outer if isinstance(outer, StopRequest) else StopRequest()
    if request is outer or threading.current_thread() is not threading.main_thread():
        yield request
        return
    before = {number: signal.signal(number, request._handle) for number in STOP_SIGNALS}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_IGN if request.number and then_ignore else handler)
