"""Export rotary position embeddings to ONNX, and prove that the graph is right."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from rope_export.errors import RequestError, UnsupportedError

# onnxruntime's official builds report usage unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from rope_export.api.exporting import export
    from rope_export.api.verifying import verify
    from rope_export.reports.results import Report, VerificationError
    from rope_export.sources.resolve import load

__all__ = ["Report", "RequestError", "UnsupportedError", "VerificationError", "export", "load", "verify"]

# Imported on first use, so that `--help` and `explain` start at once.
_MODULES = {
    "Report": "reports.results",
    "VerificationError": "reports.results",
    "export": "api.exporting",
    "load": "sources.resolve",
    "verify": "api.verifying",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
