"""Hold back Ctrl-C and SIGTERM until a step is over and its state can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupted(KeyboardInterrupt):
    """Training stopped for a signal, after saving a checkpoint if it has a folder."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yield the list of signals received so far. A third one stops at once.

    Not a second: under torchrun, one Ctrl-C arrives from both the terminal and the launcher.
    """
    received: list[int] = []

    def remember(number: int, frame: object) -> None:
        received.append(number)
        if len(received) > 2:
            raise KeyboardInterrupt

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    before = {number: signal.signal(number, remember) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
