"""Printing. Everything goes out as `Text`, so nothing that a user typed is read as markup."""

import io
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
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


class _Stages(logging.Handler):
    def __init__(self, show: Callable[[str], None]) -> None:
        super().__init__()
        self._show = show

    def emit(self, record: logging.LogRecord) -> None:
        self._show(record.getMessage())


@contextmanager
def showing_stages() -> Iterator[None]:
    """On a terminal beside a spinner, and in a pipe as a line each, with the seconds so far."""
    screen = console(stderr=True)
    start = time.monotonic()
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(
        *columns,
        console=screen,
        transient=True,
        disable=not screen.is_terminal,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task("Starting", total=None)

        def show(activity: str) -> None:
            bar.update(task, description=printable(activity))
            if not screen.is_terminal:
                with suppress(OSError):  # progress that cannot be shown changes no verdict
                    say(screen, f"[{time.monotonic() - start:4.0f} s] {activity}")

        LOGGER.addHandler(_Stages(show))
        LOGGER.setLevel(logging.INFO)
        LOGGER.propagate = False
        yield
