"""A run with no verdict must not leave an earlier run's report in place."""

import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from rope_export.core.files import write_whole

# How each kind begins. Any other file may be one that the run reads, and is left alone.
BEGINNINGS = {
    "json": rb'\{\s*"schema": \d+,\s*"passed"',
    "junit": rb'<\?xml[^>]*>\s*<testsuites name="rope-export"',
    "markdown": rb"## rope-export: ",
    "html": rb"(?s)\s*<!doctype html>.*<title>rope-export: ",
}


def withdraw_reports(arguments: Sequence[str], cause: str) -> None:
    """From the bare arguments, since a run may be refused before they are parsed."""
    words = [word for each in arguments for word in (each.split("=", 1) if each.startswith("--") else [each])]
    for option, name in () if {"-h", "--help"} & set(words) else itertools.pairwise(words):
        kind = option.removeprefix("--")
        if kind != option and kind in BEGINNINGS and os.path.isfile(name):
            with open(name, "rb") as file:
                is_ours = re.match(BEGINNINGS[kind], file.read(1024))
            if is_ours:
                from rope_export.cli.results import RENDERERS
                from rope_export.core.results import Report

                write_whole(
                    Path(name), RENDERERS[kind](Report(refused=cause)).encode(errors="backslashreplace")
                )
