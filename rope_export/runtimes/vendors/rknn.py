"""RKNN-Toolkit2's compiler, and its simulator, which runs the graph as that compiler has rewritten it."""

import ctypes
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from rope_export.core.dtypes import Arrays
from rope_export.core.errors import RequestError, RunError, brief
from rope_export.runtimes.session import (
    MAX_MESSAGE_LENGTH,
    Content,
    Session,
    Setup,
    as_declared,
    as_file,
    interface,
)

# A row of the compiler's table of layers: its number, operator, type and device, and last its name.
CPU_LAYER = re.compile(
    r"\] \d+ +(?!InputOperator|OutputOperator)(\w+) +\w+ +CPU .* \w+:(\S+) *$",
    re.MULTILINE,
)


class RknnSession(Session):
    def __init__(self, content: Content, setup: Setup) -> None:
        from rknn.api import RKNN
        from tqdm import tqdm

        # Its own lock is one between processes, which is reported as leaked when this one ends.
        tqdm.set_lock(threading.RLock())

        with as_file(content) as path, tempfile.TemporaryFile() as log:
            self._inputs, self._outputs = interface(path)
            with _printing_to(log):
                self._rknn = RKNN(verbose=True)
                try:
                    self._rknn.config(target_platform=setup.chip)
                except ValueError as error:
                    remedy = "Name one as Rockchip does, such as rk3588 or rk3576."
                    raise RequestError(f"RKNN knows no chip {brief(setup.chip)}.", remedy) from error
                self._build(path)
            log.seek(0)
            layers = CPU_LAYER.findall(log.read().decode(errors="replace"))
        self.left_on_cpu = [f"{name} ({kind})" for kind, name in layers]

    def _build(self, path: Path) -> None:
        rknn = self._rknn
        with _as_run_error():
            # Each step returns 0 if it succeeds.
            if rknn.load_onnx(str(path)) or rknn.build(do_quantization=False) or rknn.init_runtime():
                raise ValueError("RKNN did not build the graph.")

    def run(self, feeds: Arrays) -> Arrays:
        with _as_run_error():
            inputs = [feeds[name] for name in self._inputs]
            results = self._rknn.inference(inputs, data_format=["nchw"] * len(inputs))
            return as_declared(self._outputs, results)


@contextmanager
def _as_run_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # RKNN raises several kinds, with its whole stack as the message.
        last_line = str(error).strip().rpartition("\n")[2]
        raise RunError(last_line[:MAX_MESSAGE_LENGTH] or type(error).__name__) from error


@contextmanager
def _printing_to(log: IO[bytes]) -> Iterator[None]:
    """Send standard output to `log` by its file descriptor, since native code prints the table of layers."""
    before = os.dup(1)
    os.dup2(log.fileno(), 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        os.dup2(before, 1)
        os.close(before)
