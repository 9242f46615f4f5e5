"""Runs functions in other Python processes: to use every core, and to survive a vendor's crash.

It uses loky, since multiprocessing runs the user's main module again and cannot stop one hung call.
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
# An error quotes this much of the end of a lost worker's log.
QUOTED_LOG_BYTES = 400
EXIT_HANDLER_SECONDS = 10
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
    """One other process, which runs one call at a time."""

    def __init__(self, packages: Path | None = None, in_scratch: bool = False) -> None:
        """Prepare the process.

        Args:
            packages: A folder that the process imports from before any other.
            in_scratch: Work in a temporary folder. This is for a tool that litters its working folder.
        """
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        self._log.touch()
        self._is_idle = False
        self._pool = loky.ProcessPoolExecutor(
            1,
            initializer=_prepare,
            initargs=(self._log, packages, in_scratch),
            # The temporary files that a killed worker leaves are then removed with the folder.
            env=ENVIRONMENT | {"TMPDIR": self._folder.name},
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """End the process, even in the middle of a call, and remove its temporary files."""
        if self._is_idle:
            # Without its exit handlers, a lock that the process made is reported as leaked.
            # The call raises RuntimeError once Python is ending.
            with suppress(WorkerLostError, RuntimeError):
                self.call(atexit._run_exitfuncs, timeout=EXIT_HANDLER_SECONDS)
        self._pool.shutdown(kill_workers=True)
        self._folder.cleanup()

    def call(self, function: Callable[..., Result], *args: object, timeout: float = 3600) -> Result:
        """Return `function(*args)` from the process, or raise what the function raised there.

        Raises:
            WorkerLostError: The process crashed, or gave no answer within `timeout` seconds.
        """
        self._is_idle = False
        try:
            future = self._pool.submit(function, *args)
            # This waits for the call. After an error of the function's own, the process lives on.
            raised = future.exception(timeout)
            self._is_idle = not isinstance(raised, loky.BrokenProcessPool)
            return future.result()
        except (loky.BrokenProcessPool, TimeoutError) as error:
            fate = f"hung for {timeout:g} s" if isinstance(error, TimeoutError) else "crashed"
            raise WorkerLostError(f"The process {fate}. {self._end_of_log()}".strip()) from error

    def _end_of_log(self) -> str:
        """Return what the process printed last, on one line and without colours."""
        ending = self._log.read_bytes()[-QUOTED_LOG_BYTES:].decode(errors="replace")
        return " ".join(COLOURS.sub("", ending).split())


def _prepare(log: Path, packages: Path | None, in_scratch: bool) -> None:
    """Set a new worker up, from inside its process."""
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
    """Return the function's result for each job, in the order of the jobs.

    Args:
        function: Does one job. It must be picklable, and so must the jobs and the results.
        jobs: The argument of each call.
        processes: How many processes share the jobs. This one is among them.
        on_result: Gets each result as soon as it is ready, in any thread of this process.
    """
    pending: SimpleQueue[int] = SimpleQueue()
    for index in range(len(jobs)):
        pending.put(index)
    results: dict[int, Result] = {}

    def take_jobs(run: Callable[[Job], Result]) -> None:
        with suppress(Empty):
            while True:
                index = pending.get_nowait()
                results[index] = run(jobs[index])
                on_result(results[index])

    def take_jobs_for(worker: Worker) -> None:
        with suppress(WorkerLostError):
            take_jobs(lambda job: worker.call(function, job))

    # The workers end first, which frees the threads that wait on them if this one is interrupted.
    with ThreadPoolExecutor(max(processes, 1)) as threads, ExitStack() as workers:
        futures = []
        for _ in range(processes - 1):
            worker = workers.enter_context(Worker())
            futures.append(threads.submit(take_jobs_for, worker))
        take_jobs(function)
        for future in futures:
            future.result()

    # This process does the jobs that lost workers had begun.
    for index, job in enumerate(jobs):
        if index not in results:
            results[index] = function(job)
            on_result(results[index])
    return [results[index] for index in range(len(jobs))]
