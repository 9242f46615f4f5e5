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

# These are names, since Windows lacks some of the signals.
ENDING_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
NORMAL_STATUSES = (0, 1, 2)
# A shell reports a process that a signal ended as this plus the signal's number.
SIGNAL_STATUS_BASE = 128
# The child's last lines get this long to be relayed.
RELAY_SECONDS = 1


class CrashedError(Exception):
    """The child crashed. The message is the name of the signal, or the exit status."""


def supervised(command: Callable[[], NoReturn]) -> int:
    """Run the command in a child, and return its status. After a signal, this process ends by that signal.

    Without `fork`, as on Windows, the command runs in this process.

    Raises:
        CrashedError: The child ended in any other way than with a status of 0, 1 or 2.
    """
    if not hasattr(os, "fork"):
        command()

    awaited = _signals_to_await()
    scratch = Path(tempfile.mkdtemp(prefix="rope-export-"))
    stderr_reader, stderr_writer = os.pipe()
    # Nothing is written to the lifeline. The child sees it close when this process ends.
    lifeline_reader, lifeline_writer = os.pipe()
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)

    child = os.fork()
    if child == 0:
        os.close(stderr_reader)
        os.close(lifeline_writer)
        _become_child(scratch, stderr_writer, lifeline_reader)
        command()

    os.close(stderr_writer)
    with suppress(OSError):  # The child does the same, and either may come first.
        os.setpgid(child, child)
    relay = threading.Thread(target=_relay_stderr, args=[stderr_reader], daemon=True)
    relay.start()
    ending = _wait(child, awaited)

    # This ends the workers too. loky's tracker outlasts the signal, and removes their semaphores.
    _signal_group(child, signal.SIGTERM)
    if isinstance(ending, signal.Signals):
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        _remove_scratch(scratch)
        _take_default_action(ending)
        # A container's first process outlives a signal of its own, so it reports that as a shell would.
        return SIGNAL_STATUS_BASE + ending

    _remove_scratch(scratch)
    relay.join(RELAY_SECONDS)
    if ending < 0:
        raise CrashedError(signal.Signals(-ending).name)
    if ending not in NORMAL_STATUSES:
        raise CrashedError(f"status {ending}")
    return ending


def _signals_to_await() -> set[signal.Signals]:
    """Return SIGCHLD, and the signals that end or suspend a run unless this process ignores them."""
    awaited = {signal.SIGCHLD}
    for name in (*ENDING_SIGNALS, "SIGTSTP"):
        candidate = signal.Signals[name]
        if signal.getsignal(candidate) != signal.SIG_IGN:
            awaited.add(candidate)
    return awaited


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
    """Remove the child's temporary folder, and the scratch folders beside its outputs that it links to."""
    for link in scratch.glob(f"{files.SCRATCH_PREFIX}*"):
        shutil.rmtree(link.resolve(), ignore_errors=True)
    shutil.rmtree(scratch, ignore_errors=True)


def _become_child(scratch: Path, stderr_writer: int, lifeline_reader: int) -> None:
    """Give the forked process its own process group, temporary folder, signals and standard error."""
    os.setpgid(0, 0)
    tempfile.tempdir = str(scratch)
    os.environ["TMPDIR"] = str(scratch)
    files.register_scratch_in(scratch)

    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, args=[lifeline_reader], daemon=True).start()
    signal.pthread_sigmask(signal.SIG_SETMASK, [])

    # From here on, sys.__stderr__ is the real one, for our own text.
    sys.__stderr__ = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")  # type: ignore[misc]
    os.dup2(stderr_writer, 2)
    os.close(stderr_writer)


def _relay_stderr(stderr_reader: int) -> None:
    """Copy the child's standard error to ours, made printable, since a library may quote a file."""
    with open(stderr_reader, errors="backslashreplace") as lines:
        for line in lines:
            text = printable(line.removesuffix("\n"))
            with suppress(OSError):
                os.write(2, f"{text}\n".encode())


def _end_with_parent(lifeline_reader: int) -> None:
    """Wait until the parent is gone, and then end this process group."""
    # The read returns even if the parent was killed outright.
    os.read(lifeline_reader, 1)
    os.killpg(0, signal.SIGTERM)
