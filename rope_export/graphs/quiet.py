"""Keeps the exporter's and the converter's logs off the terminal."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

NOISY_LOGGERS = (
    "torch.onnx",
    "torch.export",
    "torch._subclasses.fake_tensor",
    "torch.fx.experimental.symbolic_shapes",
    "torch.fx.experimental.recording",
    "torch._export",
    "torch.utils._sympy",
    "torch._dynamo",
    "onnxscript",
    "onnx_ir",
    "transformers",
)


@contextmanager
def quiet_exporter() -> Iterator[None]:
    """Silence the exporter's logs, warnings and stderr.

    Its notes concern its own internals. What matters about the graph is checked afterwards.
    """
    loggers = [logging.getLogger(name) for name in NOISY_LOGGERS]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        # The exporter prints the graph so far when a trace fails.
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
