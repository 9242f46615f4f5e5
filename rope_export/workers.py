"""Calls in another Python process: to use every core, and to survive a vendor's crash.

Not multiprocessing, which runs the user's main module again and cannot stop one hung call.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue
from typing import Any, Self, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")
MAX_PROCESSES = 8


class WorkerLostError(Exception):
    """The process crashed, or was stopped for taking too long."""


class Worker:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the worker
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OMP_NUM_THREADS": "1"},
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        with suppress(BrokenPipeError):
            self._process.__exit__(None, None, None)
        self._log.close()

    def call(self, function: Callable[..., Result], *args: object, timeout: float = 3600) -> Result:
        assert self._process.stdin and self._process.stdout
        watchdog = threading.Timer(timeout, self._process.kill)
        watchdog.start()
        try:
            pickle.dump((function, args), self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()
            raised, value = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError) as error:
            status = self._process.wait()
            watchdog.join(0.2)
            fate = f"crashed with status {status}" if watchdog.is_alive() else f"hung for {timeout:g} s"
            raise WorkerLostError(f"The process {fate}. {self._last_words()}".strip()) from error
        finally:
            watchdog.cancel()
        if raised:
            raise value
        return value

    def _last_words(self) -> str:
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - 400, 0))
        return " ".join(self._log.read().decode(errors="replace").split())


def serve() -> None:
    # Native libraries print to standard output, which would corrupt the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        function, args = pickle.load(requests)
        reply: tuple[bool, Any]
        try:
            reply = False, function(*args)
        except Exception as error:
            error.add_note(traceback.format_exc())
            reply = True, error
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


def core_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_PROCESSES)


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
        drain(lambda job: worker.call(function, job))

    # The workers end first, which frees the threads that wait on them if this one is interrupted.
    with ThreadPoolExecutor(max(processes, 1)) as threads, ExitStack() as workers:
        helpers = [threads.submit(drain_into, workers.enter_context(Worker())) for _ in range(processes - 1)]
        drain(function)
        for helper in helpers:
            helper.result()
    return [results[index] for index in range(len(jobs))]
