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


def report_kind(kind: str) -> OutputKind:
    return OutputKind(f"an earlier --{kind} report", partial(_is_report, kind))


def _is_report(kind: str, path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.match(BEGINNINGS[kind], file.read(1024)))


def withdraw_reports(arguments: Sequence[str], cause: str) -> None:
    """Replace older reports by refusals. This reads the bare arguments, since they may not parse."""
    words = [
        word
        for argument in arguments
        for word in (argument.split("=", 1) if argument.startswith("--") else [argument])
    ]
    if {"-h", "--help"} & set(words):
        return
    for option, name in itertools.pairwise(words):
        kind = option.removeprefix("--")
        if kind == option or kind not in BEGINNINGS or not os.path.isfile(name):
            continue
        path = Path(name)
        if _is_report(kind, path) and not is_read_only(path):
            from rope_export.cli.results import RENDERERS
            from rope_export.verdict.results import Report

            write_whole(path, RENDERERS[kind](Report(refused=cause)).encode(errors="backslashreplace"))
