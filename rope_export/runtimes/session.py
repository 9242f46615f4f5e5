"""What every runtime offers, and how it fails."""

from pathlib import Path
from typing import Protocol

import numpy as np

Arrays = dict[str, np.ndarray]
# A serialized model, or the path of one that may have external data.
Content = bytes | Path


class Session(Protocol):
    def run(self, feeds: Arrays) -> Arrays: ...


class RunError(Exception):
    """The runtime reported that it cannot load or run the graph."""


class FallbackError(RunError):
    """A node was given to the CPU instead of the provider."""


class CrashError(RunError):
    """The runtime crashed or hung."""
