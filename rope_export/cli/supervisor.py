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

from rope_export.reports.escaping import printable
from rope_export.system import files

ENDING = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")


class CrashedError(Exception):
    pass


def supervised(command: Callable[[], NoReturn]) -> int:
    """Run the command in a child, and return its status. After a signal, this process ends by that signal.

    Raises:
        CrashedError: The child ended in any other way than with a status of 0, 1 or 2.
    """
    if not hasattr(os, "fork"):
        command()
    wanted = (signal.Signals[name] for name in (*ENDING, "SIGTSTP"))
    awaited = {signals for signals in wanted if signal.getsignal(signals) != signal.SIG_IGN} | {
        signal.SIGCHLD
    }
    scratch = Path(tempfile.mkdtemp(prefix="rope-export-"))
    (heard, told) = os.pipe()
    (lifeline, held) = os.pipe()
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    if not (child := os.fork()):
        os.close(heard)
        os.close(held)
        _become_child(scratch, told, lifeline)
        command()
    os.close(told)
    with suppress(OSError):  # The child does the same, and either may come first.
        os.setpgid(child, child)
    relay = threading.Thread(target=_relay, args=[heard], daemon=True)
    relay.start()
    ending = _wait(child, awaited)
    # This ends the workers too. loky's tracker outlasts the signal, and removes their semaphores.
    _signal_group(child, signal.SIGTERM)
    if isinstance(ending, signal.Signals):
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    _remove_scratch(scratch)
    if isinstance(ending, signal.Signals):
        _take_default_action(ending)
        # A container's first process outlives a signal of its own, so it reports that as a shell would.
        return 128 + ending
    relay.join(1)
    if ending not in (0, 1, 2):
        raise CrashedError(signal.Signals(-ending).name if ending < 0 else f"status {ending}")
    return ending


def _wait(child: int, awaited: set[signal.Signals]) -> int | signal.Signals:
    """Return the child's exit code, or the signal that is to end the run."""
    while True:
        received = signal.Signals(signal.sigwait(awaited))
        if received == signal.SIGCHLD:
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                return os.waitstatus_to_exitcode(status)
        elif received == signal.SIGTSTP:
            # The child has a process group of its own, which the terminal's Ctrl-Z does not reach.
            _signal_group(child, signal.SIGSTOP)
            _take_default_action(received)
            _signal_group(child, signal.SIGCONT)
        else:
            return received


def _signal_group(child: int, sent: signal.Signals) -> None:
    with suppress(ProcessLookupError, PermissionError):  # Every process of the group has ended.
        os.killpg(child, sent)


def _take_default_action(received: signal.Signals) -> None:
    """End or suspend this process, as the signal would have if it had not been blocked."""
    signal.signal(received, signal.SIG_DFL)
    signal.raise_signal(received)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [received])
    signal.pthread_sigmask(signal.SIG_BLOCK, [received])


def _remove_scratch(scratch: Path) -> None:
    for link in scratch.glob(f"{files.SCRATCH_PREFIX}*"):
        shutil.rmtree(link.resolve(), ignore_errors=True)
    shutil.rmtree(scratch, ignore_errors=True)


def _become_child(scratch: Path, told: int, lifeline: int) -> None:
    os.setpgid(0, 0)
    tempfile.tempdir = os.environ["TMPDIR"] = str(scratch)
    files.register_scratch_in(scratch)
    for signals in (signal.SIGTERM, signal.SIGCHLD):
        signal.signal(signals, signal.SIG_DFL)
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
