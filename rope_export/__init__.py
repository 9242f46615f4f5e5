"""Export rotary position embeddings to ONNX, and prove that the graph is right."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from rope_export.core.errors import RequestError, UnsupportedError

# onnxruntime's official builds report usage unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from rope_export.api.backbone import backbone
    from rope_export.api.check import check
    from rope_export.api.export import export
    from rope_export.api.fix import fix
    from rope_export.api.install import install
    from rope_export.api.verify import verify
    from rope_export.backbones.inputs import Custom, Image, Tokens
    from rope_export.backbones.tracing.patching import patch
    from rope_export.sources.resolve import load
    from rope_export.verdict.results import Report, VerificationError

__all__ = [
    "Custom",
    "Image",
    "Report",
    "RequestError",
    "Tokens",
    "UnsupportedError",
    "VerificationError",
    "backbone",
    "check",
    "export",
    "fix",
    "install",
    "load",
    "patch",
    "verify",
]

# Imported on first use, so that `--help` and `explain` start at once.
_MODULES = {
    "Custom": "backbones.inputs",
    "Image": "backbones.inputs",
    "Report": "verdict.results",
    "Tokens": "backbones.inputs",
    "VerificationError": "verdict.results",
    "backbone": "api.backbone",
    "check": "api.check",
    "export": "api.export",
    "fix": "api.fix",
    "install": "api.install",
    "load": "sources.resolve",
    "patch": "backbones.tracing.patching",
    "verify": "api.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
