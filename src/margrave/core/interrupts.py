"""Ctrl-C and SIGTERM: stop where the state is whole, so that it can be saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager


class Interrupted(KeyboardInterrupt):
    """Work stopped for a signal, after saving its progress if it has a place for that."""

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

    with _handled((signal.SIGINT, signal.SIGTERM), remember):
        yield received


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back signals during the block, and then let the first take its usual course."""
    with deferred_signals() as received:
        yield
    if received:
        signal.raise_signal(received[0])


def interrupting_on_sigterm() -> AbstractContextManager[None]:
    """Let SIGTERM raise ``Interrupted``, so that it takes the path of Ctrl-C."""

    def interrupt(number: int, frame: object) -> None:
        raise Interrupted(number)

    return _handled((signal.SIGTERM,), interrupt)


@contextmanager
def _handled(numbers: tuple[int, ...], handler: Callable[[int, object], None]) -> Iterator[None]:
    in_main_thread = threading.current_thread() is threading.main_thread()
    # A handler that was set outside Python reads as None, and could not be put back.
    ours = [each for each in numbers if in_main_thread and signal.getsignal(each) is not None]
    before = {number: signal.signal(number, handler) for number in ours}
    try:
        yield
    finally:
        for number, usual in before.items():
            signal.signal(number, usual)
