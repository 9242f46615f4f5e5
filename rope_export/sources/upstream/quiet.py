"""Keeps transformers' advice off the terminal. Whatever matters in it is checked here and reported."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from rope_export.core.errors import missing_extra


@contextmanager
def quiet_transformers(need: str = "This source") -> Iterator[None]:
    """Silence transformers' log, its progress bars and Python's warnings during the block.

    Args:
        need: What needs transformers, as the subject of the error's sentence.

    Raises:
        RequestError: transformers is not installed.
    """
    try:
        from transformers.utils import logging
    except ImportError as error:
        raise missing_extra(need, "transformers", "hf") from error

    level = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()
