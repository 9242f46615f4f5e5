"""A session in a process of its own, so that a vendor's crash is a finding."""

import atexit
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from rope_export.core.dtypes import Arrays
from rope_export.core.errors import CrashError, RunError
from rope_export.runtimes.session import Content, Session, Setup
from rope_export.system.workers import Worker, WorkerLostError

# The bytes, the name of the type and the shape of each array.
Packed = dict[str, tuple[bytes, str, tuple[int, ...]]]
Loader = Callable[[Content, Setup], Session]
# A vendor's tool takes seconds to import, so its process serves one graph after another.
_idle: dict[tuple[Loader, Path | None], Worker] = {}
_in_this_worker: dict[str, Session] = {}


@atexit.register
def _stop_idle() -> None:
    while _idle:
        _idle.popitem()[1].stop()


def _packed(arrays: Arrays) -> Packed:
    """Turn arrays into plain values. The worker may have an older numpy, which cannot unpickle them."""
    return {name: (array.tobytes(), array.dtype.name, array.shape) for name, array in arrays.items()}


def _unpacked(packed: Packed) -> Arrays:
    return {
        name: np.frombuffer(data, dtype).reshape(shape).copy()
        for name, (data, dtype, shape) in packed.items()
    }


def _load(load: Loader, content: Content, setup: Setup) -> Sequence[str]:
    _in_this_worker["session"] = load(content, setup)
    return _in_this_worker["session"].left_on_cpu


def _run(feeds: Packed) -> Packed:
    return _packed(_in_this_worker["session"].run(_unpacked(feeds)))


def _unload() -> None:
    _in_this_worker.clear()


class RemoteSession(Session):
    def __init__(
        self, name: str, load: Loader, content: Content, setup: Setup, timeout: float, aborts: bool
    ) -> None:
        """Prepare a session, which `load` then starts.

        Args:
            name: The provider's name, for messages.
            load: Makes the real session, in the worker.
            content: The model's bytes or path.
            setup: What `load` needs besides.
            timeout: The seconds that one load or one run may take.
            aborts: Whether the runtime aborts its process where another would report an error.
        """
        self._name = name
        self._timeout = timeout
        self._aborts = aborts
        self._key = (load, setup.folder)
        self._folder = setup.folder
        if isinstance(content, Path):
            content = content.resolve()
        self._arguments = (load, content, setup)
        self._worker: Worker | None = None

    def load(self) -> Worker:
        """Return the worker that has the graph loaded. If there is none, load it in an idle or a new one."""
        if self._worker is None:
            self._worker = _idle.pop(self._key, None) or Worker(self._folder, in_scratch=True)
            with self._reporting_crashes(CrashError):
                self.left_on_cpu = self._worker.call(_load, *self._arguments, timeout=self._timeout)
        return self._worker

    def run(self, feeds: Arrays) -> Arrays:
        worker = self.load()
        with self._reporting_crashes(RunError if self._aborts else CrashError):
            return _unpacked(worker.call(_run, _packed(feeds), timeout=self._timeout))

    def close(self, is_sound: bool) -> None:
        """Keep the worker for the next graph if it is sound and none is kept yet. Otherwise, stop it."""
        worker = self._worker
        self._worker = None
        if not worker:
            return

        if is_sound and self._key not in _idle:
            try:
                worker.call(_unload, timeout=self._timeout)
                _idle[self._key] = worker
                return
            except WorkerLostError:
                pass
        worker.stop()

    @contextmanager
    def _reporting_crashes(self, kind: type[RunError]) -> Iterator[None]:
        try:
            yield
        except WorkerLostError as error:
            self.close(is_sound=False)
            raise kind(f"The {self._name} runtime stopped. {error}") from error
