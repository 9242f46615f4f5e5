"""Printing. Everything goes out as `Text`, so nothing that a user typed is read as markup."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from rope_export.reports.escaping import printable

STYLES = {"passed": "green", "failed": "bold red", "not run": "yellow"}
# In a pipe or a CI log, a row stays on one line.
UNWRAPPED = 10_000


def console(stderr: bool = False) -> Console:
    screen = Console(stderr=stderr, highlight=False)
    return screen if screen.is_terminal else Console(stderr=stderr, highlight=False, width=UNWRAPPED)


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


@contextmanager
def progress(activity: str) -> Iterator[Callable[[int, int], None]]:
    screen = console(stderr=True)
    columns = SpinnerColumn(), activity, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal) as bar:
        task = bar.add_task(activity, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
