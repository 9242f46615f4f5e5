"""Makes the calls of the API take turns.

torch's exporter changes the state of the whole process, and so do the log levels that a call lowers. Two
calls that overlapped would each restore what the other had set.
"""

import functools
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from rope_export.system.garbage_collector import collector_slowed

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_api_lock = threading.RLock()


def exclusive(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make a public function wait for any call that is under way in another thread."""

    @functools.wraps(function)
    def in_turn(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with _api_lock, collector_slowed():
            return function(*args, **kwargs)

    return in_turn
