"""Recognises the reports of earlier runs. A run with no verdict must not leave one in place."""

import itertools
import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from rope_export.system.files import write_whole
from rope_export.system.protection import OutputKind, is_read_only

# How each kind begins. Any other file may be one that the run reads, and is left alone.
BEGINNINGS = {
    "json": rb'\{\s*"schema": \d+,\s*"passed"',
    "junit": rb'<\?xml[^>]*>\s*<testsuites name="rope-export"',
    "markdown": rb"## rope-export: ",
    "html": rb"(?s)\s*<!doctype html>.*<title>rope-export: ",
}
BEGINNING_BYTES = 1024


def report_kind(kind: str) -> OutputKind:
    """Return the kind of output for a report such as "json". It may replace an earlier report of its kind."""
    return OutputKind(f"an earlier --{kind} report", partial(_is_report, kind))


def _is_report(kind: str, path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.match(BEGINNINGS[kind], file.read(BEGINNING_BYTES)))


def withdraw_reports(arguments: Sequence[str], cause: str) -> None:
    """Replace each older report that the command line names by one that says that the run was refused.

    Args:
        arguments: The bare words of the command line. They are read here, since they may not parse.
        cause: Why the run has no verdict.
    """
    words = _split_at_equals(arguments)
    if "-h" in words or "--help" in words:
        return

    for option, name in itertools.pairwise(words):
        kind = option.removeprefix("--")
        is_report_option = option.startswith("--") and kind in BEGINNINGS
        if not is_report_option or not os.path.isfile(name):
            continue
        path = Path(name)
        if _is_report(kind, path) and not is_read_only(path):
            from rope_export.cli.reporting import RENDERERS
            from rope_export.verdict.results import Report

            refusal = RENDERERS[kind](Report(refused=cause))
            write_whole(path, refusal.encode(errors="backslashreplace"))


def _split_at_equals(arguments: Sequence[str]) -> list[str]:
    """Return the arguments with each `--option=value` as two words."""
    words = []
    for argument in arguments:
        if argument.startswith("--"):
            words.extend(argument.split("=", 1))
        else:
            words.append(argument)
    return words
