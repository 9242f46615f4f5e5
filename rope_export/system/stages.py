"""Says what a run is doing, which the command line shows.

In Python, a stage is a log record at INFO, and the progress within it is one at DEBUG.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

LOGGER = logging.getLogger("rope_export.stages")
# The counts of the loops that are running, outermost first.
_COUNTS: ContextVar[tuple[str, ...]] = ContextVar("counts", default=())


def stage(activity: str) -> None:
    """Announce the activity that the run is starting."""
    LOGGER.info("%s", activity)


@contextmanager
def progress(noun: str, number: int, total: int | None = None) -> Iterator[None]:
    """Say how far the stage is during the block, such as "case 3 of 17". Nested counts are joined."""
    count = f"{noun} {number:,}" if total is None else f"{noun} {number:,} of {total:,}"
    token = _COUNTS.set((*_COUNTS.get(), count))
    _log_counts()
    try:
        yield
    finally:
        _COUNTS.reset(token)
        _log_counts()


def _log_counts() -> None:
    LOGGER.debug("%s", ", ".join(_COUNTS.get()))
