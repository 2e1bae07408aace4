"""Work under a timeout runs in a process of its own, which can be ended at any moment."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

from margrave.core.errors import MargraveError
from margrave.verifying.outcome import Outcome

# A longer wait would overflow the system's timers.
LONGEST_WAIT = 1e6


def before(deadline: float, work: Callable[[], Outcome]) -> Outcome:
    """Return what ``work`` does, or "timeout" when ``time.monotonic`` reaches ``deadline``."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    worker = context.Process(target=_serve, args=(work, sender), daemon=True)
    worker.start()
    sender.close()
    try:
        while not receiver.poll(min(LONGEST_WAIT, max(0, deadline - time.monotonic()))):
            if time.monotonic() >= deadline:
                return Outcome("timeout")
        answer = receiver.recv()
    except EOFError:
        raise MargraveError(
            "The process that verifies ended without an answer. It may have run out of memory."
        ) from None
    finally:
        worker.kill()
        worker.join()
        receiver.close()
    if isinstance(answer, Exception):
        raise answer
    return answer


def _serve(work: Callable[[], Outcome], sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent meets Ctrl-C, and ends this process.
    if "fork" in multiprocessing.get_all_start_methods():
        # Under "spawn", a lock that a library makes here is reported as leaked when we are ended.
        multiprocessing.set_start_method("fork", force=True)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        sender.send(work())
    except (MargraveError, OSError, MemoryError) as error:
        sender.send(error)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
