"""Calls in another Python process: to use every core, and to survive a vendor's crash.

On loky, since multiprocessing runs the user's main module again and cannot stop one hung call.
"""

import atexit
import os
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Self, TypeVar

import loky

Job = TypeVar("Job")
Result = TypeVar("Result")
MAX_PROCESSES = 8
COLOURS = re.compile(r"\x1b\[[\d;]*m")
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "PYTHONSAFEPATH": "1",
    # A Python stack would push a crashing library's own message out of the log's end.
    "PYTHONFAULTHANDLER": "",
    # loky replaces a worker whose memory has grown, and a session that it holds would be lost.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15",
}


class WorkerLostError(Exception):
    """The process crashed, or was stopped for taking too long."""


class Worker:
    def __init__(self, packages: Path | None = None, in_scratch: bool = False) -> None:
        """It imports from `packages` first. `in_scratch` is for a tool that litters its working folder."""
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        self._log.touch()
        self._is_idle = False
        self._pool = loky.ProcessPoolExecutor(
            1,
            initializer=_prepare,
            initargs=(self._log, packages, in_scratch),
            # So that what a killed worker leaves there goes too.
            env=ENVIRONMENT | {"TMPDIR": self._folder.name},
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        if self._is_idle:
            # Otherwise a lock that it made is reported as leaked.
            with suppress(WorkerLostError, RuntimeError):  # the second once Python is ending
                self.call(atexit._run_exitfuncs, timeout=10)
        self._pool.shutdown(kill_workers=True)
        self._folder.cleanup()

    def call(self, function: Callable[..., Result], *args: object, timeout: float = 3600) -> Result:
        self._is_idle = False
        try:
            future = self._pool.submit(function, *args)
            self._is_idle = not isinstance(future.exception(timeout), loky.BrokenProcessPool)
            return future.result()
        except (loky.BrokenProcessPool, TimeoutError) as error:
            fate = f"hung for {timeout:g} s" if isinstance(error, TimeoutError) else "crashed"
            ending = COLOURS.sub("", self._log.read_bytes()[-400:].decode(errors="replace"))
            last_words = " ".join(ending.split())
            raise WorkerLostError(f"The process {fate}. {last_words}".strip()) from error


def _prepare(log: Path, packages: Path | None, in_scratch: bool) -> None:
    if packages:
        sys.path.insert(0, str(packages))
    if in_scratch:
        os.chdir(log.parent)
    # Native libraries print, which would corrupt a report on standard output.
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)


def core_count() -> int:
    return min(loky.cpu_count(), MAX_PROCESSES)


def run_all(
    function: Callable[[Job], Result],
    jobs: Sequence[Job],
    processes: int,
    on_result: Callable[[Result], None] = lambda _: None,
) -> list[Result]:
    """`function` of each job, in order, shared between this process and `processes - 1` others."""
    pending: SimpleQueue[int] = SimpleQueue()
    for index in range(len(jobs)):
        pending.put(index)
    results: dict[int, Result] = {}

    def drain(run: Callable[[Job], Result]) -> None:
        with suppress(Empty):
            while True:
                index = pending.get_nowait()
                results[index] = run(jobs[index])
                on_result(results[index])

    def drain_into(worker: Worker) -> None:
        # What a lost worker had begun is done here at the end.
        with suppress(WorkerLostError):
            drain(lambda job: worker.call(function, job))

    # The workers end first, which frees the threads that wait on them if this one is interrupted.
    with ThreadPoolExecutor(max(processes, 1)) as threads, ExitStack() as workers:
        helpers = [threads.submit(drain_into, workers.enter_context(Worker())) for _ in range(processes - 1)]
        drain(function)
        for helper in helpers:
            helper.result()
    for index in sorted(set(range(len(jobs))) - results.keys()):
        results[index] = function(jobs[index])
        on_result(results[index])
    return [results[index] for index in range(len(jobs))]
