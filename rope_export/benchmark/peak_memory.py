"""Measures the memory that a graph needs: its weights, and the most that a run holds at once."""

import subprocess
from collections.abc import Mapping
from pathlib import Path

import psutil

from rope_export.benchmark.timing import bound, timed_session
from rope_export.core.dtypes import Arrays
from rope_export.system.workers import Worker, WorkerLostError

GPU_QUERY = ("nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits")
MEBIBYTE = 2**20


def peak_bytes(path: Path, feeds: Arrays, device: str, shared: Mapping[str, str]) -> int | None:
    """Run a graph once in a new process, and return the memory that this took, or None if it is not known."""
    with Worker() as worker:
        try:
            return worker.call(_growth, path, feeds, device, shared)
        except (WorkerLostError, OSError, ValueError, subprocess.SubprocessError):
            return None


def _growth(path: Path, feeds: Arrays, device: str, shared: Mapping[str, str]) -> int:
    before = _used(device)
    run = bound(timed_session(path, device, threads=1), feeds, device, shared)
    run()
    # onnxruntime's arena keeps all that a run has needed.
    return _used(device) - before


def _used(device: str) -> int:
    """Return the bytes that this process holds, or on a GPU those that all do."""
    if device == "cpu":
        return int(psutil.Process().memory_info().rss)
    lines = subprocess.run(GPU_QUERY, capture_output=True, text=True, check=True).stdout.split()
    return sum(map(int, lines)) * MEBIBYTE
