"""Runs a command in a child process, so that a crash has a message and a signal ends the run at once.

Native code may segfault on a damaged file, holds off Python's signal handlers, and prints what it likes.
"""

import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from rope_export.core import files
from rope_export.reports.escaping import printable

STOPPING = ("SIGINT", "SIGTERM", "SIGHUP")


class CrashedError(Exception):
    pass


def supervised(command: Callable[[], NoReturn]) -> int:
    """The command's status. Raises CrashedError. After a signal, this process ends by that signal too."""
    if not hasattr(os, "fork"):
        command()
    stopping = {each for name in STOPPING if signal.getsignal(each := signal.Signals[name]) != signal.SIG_IGN}
    scratch = Path(tempfile.mkdtemp(prefix="rope-export-"))
    (heard, told), (lifeline, held) = os.pipe(), os.pipe()
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, {*stopping, signal.SIGCHLD})
    if not (child := os.fork()):
        os.close(heard)
        os.close(held)
        _become_child(scratch, told, lifeline)
        command()
    os.close(told)
    with suppress(OSError):  # whichever of the two comes first
        os.setpgid(child, child)
    relay = threading.Thread(target=_relay, args=[heard], daemon=True)
    relay.start()
    ended, received = 0, int(signal.SIGCHLD)
    while not ended and (received := signal.sigwait({*stopping, signal.SIGCHLD})) == signal.SIGCHLD:
        ended, status = os.waitpid(child, os.WNOHANG)
    # The workers too. loky's tracker outlasts this signal, and removes their semaphores.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child, signal.SIGTERM)
    if not ended:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    for link in scratch.glob(f"{files.SCRATCH_PREFIX}*"):
        shutil.rmtree(link.resolve(), ignore_errors=True)
    shutil.rmtree(scratch, ignore_errors=True)
    if not ended:
        signal.signal(received, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [received])
        signal.raise_signal(received)
    relay.join(1)
    if (code := os.waitstatus_to_exitcode(status)) not in (0, 1, 2):
        raise CrashedError(signal.Signals(-code).name if code < 0 else f"status {code}")
    return code


def _become_child(scratch: Path, told: int, lifeline: int) -> None:
    os.setpgid(0, 0)
    tempfile.tempdir = os.environ["TMPDIR"] = str(scratch)
    files.register_scratch_in(scratch)
    for each in (signal.SIGTERM, signal.SIGCHLD):
        signal.signal(each, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, args=[lifeline], daemon=True).start()
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    # From here on, sys.__stderr__ is the real one, for our own text.
    sys.__stderr__ = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")  # type: ignore[misc]
    os.dup2(told, 2)
    os.close(told)


def _relay(heard: int) -> None:
    """What libraries print may quote a file."""
    with open(heard, errors="backslashreplace") as lines:
        for line in lines:
            with suppress(OSError):
                os.write(2, f"{printable(line.removesuffix(chr(10)))}\n".encode())


def _end_with_parent(lifeline: int) -> None:
    """The read returns once the parent is gone, even if that was killed outright."""
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGTERM)
