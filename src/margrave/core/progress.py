"""Progress bars and notes, on standard error and from the main process only."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from margrave.core.collectives import is_main
from margrave.core.text import printable

SECONDS_BETWEEN_LOG_LINES = 30


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Go on without notes. Rich would exit, and lose the work for want of a reader."""
        self.quiet = True


console = _Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def note(message: str) -> None:
    if is_main():
        console.print(printable(message, lines=True))


@contextmanager
def progress(description: str, total: float, done: float = 0) -> Iterator[Callable[[float], None]]:
    """Show a bar with the time left, and yield the function that advances it by an amount."""
    if not (console.is_terminal and is_main()):
        yield _log_lines(description, total, done)
        return
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn())
    with Progress(
        *columns, TimeRemainingColumn(), console=console, transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(printable(description), total=total, completed=int(done))
        yield lambda amount: bar.advance(task, amount)


def _log_lines(description: str, total: float, done_before: float) -> Callable[[float], None]:
    """Stand in for a bar where standard error is a file: a plain line now and then."""
    start = last_line = time.monotonic()
    done = done_before

    def advance(amount: float) -> None:
        nonlocal done, last_line
        done += amount
        now = time.monotonic()
        if now - last_line > SECONDS_BETWEEN_LOG_LINES and done_before < done < total:
            left = round((now - start) * (total - done) / (done - done_before))
            note(f"{description}: {done / total:.0%}, {timedelta(seconds=left)} left")
            last_line = now

    return advance
