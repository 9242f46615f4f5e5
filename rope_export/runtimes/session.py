"""What every runtime offers, and how it fails."""

from pathlib import Path
from typing import Protocol

from rope_export.core.dtypes import Arrays

# A serialized model, or the path of one that may have external data.
Content = bytes | Path


class Session(Protocol):
    def run(self, feeds: Arrays) -> Arrays: ...
