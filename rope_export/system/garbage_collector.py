"""Keeps Python's garbage collector from walking a large, growing heap again and again."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# At ten times the default, importing torch or tracing a model meets one full collection and not eight.
RARE_FULL_COLLECTIONS = 100


@contextmanager
def collector_slowed() -> Iterator[None]:
    """Make full collections rare during the block."""
    young, middle, full = gc.get_threshold()
    gc.set_threshold(young, middle, max(full, RARE_FULL_COLLECTIONS))
    try:
        yield
    finally:
        gc.set_threshold(young, middle, full)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Turn the collector off during the block, which should be work that makes no garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
