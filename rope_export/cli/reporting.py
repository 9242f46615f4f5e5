"""Runs a command that gives a verdict, writes its reports, and ends with the status that it earns."""

from collections.abc import Callable, Mapping
from pathlib import Path

import typer

from rope_export.cli import terminal
from rope_export.cli.older_reports import report_kind
from rope_export.cli.printing import print_report
from rope_export.core.errors import RequestError
from rope_export.reports.as_html import to_html
from rope_export.reports.as_json import to_json
from rope_export.reports.as_junit import to_junit
from rope_export.reports.as_markdown import to_markdown
from rope_export.system.files import write_whole
from rope_export.system.protection import require_distinct, writing
from rope_export.verdict.results import Report

RENDERERS: dict[str, Callable[[Report], str]] = {
    "json": to_json,
    "junit": to_junit,
    "markdown": to_markdown,
    "html": to_html,
}
STANDARD_OUTPUT = Path("-")


def judge(
    run: Callable[[], Report],
    destinations: Mapping[str, Path | None],
    output: str | Path | None = None,
    verbose: bool = False,
    force: bool = False,
) -> None:
    """Check that the reports can be written, run, write them, print, and exit."""
    wanted = {kind: path for kind, path in destinations.items() if path is not None}
    files = {kind: path for kind, path in wanted.items() if path != STANDARD_OUTPUT}
    if len(wanted) > len(files) + 1:
        raise RequestError("Only one report can go to standard output.", "Name a file for the others.")
    require_distinct(map(Path, filter(None, [output, *files.values()])))
    outputs = [(path, report_kind(kind)) for kind, path in files.items()]
    with writing(outputs, force), terminal.showing_stages():
        report = run()
    for kind, path in wanted.items():
        if path == STANDARD_OUTPUT:
            terminal.write_document(RENDERERS[kind](report))
        else:
            write_whole(path, RENDERERS[kind](report).encode(errors="backslashreplace"))
    print_report(terminal.console(stderr=STANDARD_OUTPUT in wanted.values()), report, verbose)
    raise typer.Exit(_status_of(report))


def _status_of(report: Report) -> int:
    if any(file.refused for file in report.files):
        return 2
    return 0 if report.passed else 1
