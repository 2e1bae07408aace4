"""A training process that kills itself. It lives here so that a child process can import it."""

import os
import signal
import time
from pathlib import Path

from margrave.runs.training import train_recipe


def train_until_killed(recipe, out, saves, delay):
    """Die in the middle of a save or, with a delay, at some moment after it."""
    write_bytes = Path.write_bytes

    def write(path, content):
        nonlocal saves
        saves -= 1
        if saves == 0 and delay is None:
            write_bytes(path, content[: len(content) // 2])
            os.kill(os.getpid(), signal.SIGKILL)
        if saves == 0:
            signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
            signal.setitimer(signal.ITIMER_REAL, delay)
        return write_bytes(path, content)

    Path.write_bytes = write
    train_recipe(recipe, out, device="cpu", resume=True)
    time.sleep(10)
