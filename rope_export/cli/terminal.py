"""Printing. Everything goes out as `Text`, so nothing that a user typed is read as markup."""

import io
import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from rich import box
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from rope_export.reports.escaping import printable
from rope_export.system.stages import LOGGER

STYLES = {"passed": "green", "failed": "bold red", "not run": "yellow", "not checked": "yellow"}
# Of a table in a pipe or a CI log. Other lines are never wrapped.
PIPE_WIDTH = 100


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A reader that has left, as `head` does, changes no verdict."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def console(stderr: bool = False) -> Console:
    file = sys.__stderr__ if stderr else None
    width = None if Console(file=file).is_terminal else PIPE_WIDTH
    return _Console(file=file, highlight=False, width=width)


def write_document(text: str) -> None:
    """Write a report to standard output in UTF-8, as in a file, whatever the console's code page is."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    console().out(text, end="")


def say(screen: Console, text: object = "", style: str = "") -> None:
    screen.print(Text(printable(text), style), soft_wrap=True)


def table(screen: Console, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns that are empty in every row are left out."""
    cells = [[printable(cell) for cell in row] for row in rows]
    filled = [index for index in range(len(headings)) if any(row[index] for row in cells)]
    grid = Table(box=box.SIMPLE_HEAD if screen.is_terminal else None, show_edge=False, pad_edge=False)
    for index in filled:
        short = max(len(row[index]) for row in cells) <= 10
        grid.add_column(headings[index], overflow="fold", no_wrap=short)
    for row in cells:
        grid.add_row(*(Text(row[index], STYLES.get(row[index], "")) for index in filled))
    screen.print(grid)


class _StageLine(logging.Handler):
    """Keeps the stage, and the progress within it, beside a terminal's spinner."""

    def __init__(self, bar: Progress) -> None:
        super().__init__()
        self._bar = bar
        self._stage = "Starting"
        self._task = bar.add_task(self._stage, total=None)

    def emit(self, record: logging.LogRecord) -> None:
        counts = ""
        if record.levelno == logging.DEBUG:
            counts = record.getMessage()
        else:
            self._stage = printable(record.getMessage())
        self._bar.update(self._task, description=f"{self._stage}: {counts}" if counts else self._stage)


class _StageLog(logging.Handler):
    """Prints a line for each stage, with the seconds so far."""

    def __init__(self, screen: Console) -> None:
        super().__init__()
        self._screen = screen
        self._start = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # Progress that cannot be shown changes no verdict.
            say(self._screen, f"[{time.monotonic() - self._start:4.0f} s] {record.getMessage()}")


@contextmanager
def showing_stages() -> Iterator[None]:
    """On a terminal, show each stage and its progress beside a spinner. A pipe gets only the stages."""
    screen = console(stderr=True)
    if not screen.is_terminal:
        with _handled_by(_StageLog(screen), logging.INFO):
            yield
        return

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    bar = Progress(*columns, console=screen, transient=True, redirect_stdout=False, redirect_stderr=False)
    with _handled_by(_StageLine(bar), logging.DEBUG), bar:
        yield


@contextmanager
def _handled_by(handler: logging.Handler, level: int) -> Iterator[None]:
    LOGGER.propagate = False
    LOGGER.setLevel(level)
    LOGGER.addHandler(handler)
    try:
        yield
    finally:
        LOGGER.removeHandler(handler)
