"""A report on the terminal and in files, and the exit status that it earns."""

import math
from collections.abc import Callable, Mapping
from itertools import groupby
from pathlib import Path

import typer
from rich.console import Console

from rope_export.cli import terminal
from rope_export.cli.older_reports import report_kind
from rope_export.cli.terminal import say
from rope_export.core.errors import RequestError
from rope_export.reports.as_html import to_html
from rope_export.reports.as_json import to_json
from rope_export.reports.as_junit import to_junit
from rope_export.reports.as_markdown import to_markdown
from rope_export.reports.text import Group, finding_line, groups, number, remarks, verdict
from rope_export.system.files import write_whole
from rope_export.system.protection import require_distinct, writing
from rope_export.verdict.results import CaseResult, Report, Timing

RENDERERS: dict[str, Callable[[Report], str]] = {
    "json": to_json,
    "junit": to_junit,
    "markdown": to_markdown,
    "html": to_html,
}
STANDARD_OUTPUT = Path("-")
SHOWN_OF_EACH_CODE = 10


def judge(
    run: Callable[[], Report],
    destinations: Mapping[str, Path | None],
    output: Path | None = None,
    verbose: bool = False,
    force: bool = False,
) -> None:
    """Check that the reports can be written, run, write them, print, and exit."""
    wanted = {kind: path for kind, path in destinations.items() if path is not None}
    files = {kind: path for kind, path in wanted.items() if path != STANDARD_OUTPUT}
    if len(wanted) > len(files) + 1:
        raise RequestError("Only one report can go to standard output.", "Name a file for the others.")
    require_distinct(filter(None, [output, *files.values()]))
    outputs = [(path, report_kind(kind)) for kind, path in files.items()]
    with writing(outputs, force), terminal.showing_stages():
        report = run()
    for kind, path in wanted.items():
        if path == STANDARD_OUTPUT:
            terminal.write_document(RENDERERS[kind](report))
        else:
            write_whole(path, RENDERERS[kind](report).encode(errors="backslashreplace"))
    _print(terminal.console(stderr=STANDARD_OUTPUT in wanted.values()), report, verbose)
    raise typer.Exit(_status_of(report))


def _status_of(report: Report) -> int:
    if any(file.refused for file in report.files):
        return 2
    return 0 if report.passed else 1


def _print(screen: Console, report: Report, verbose: bool) -> None:
    grouped = list(groups(report))
    if report.timings:
        _print_timings(screen, report.timings)
    elif verbose or len({group.subject.title for group in grouped}) == 1:
        for group in grouped:
            _print_cases(screen, group)
    elif grouped:
        _print_summary(screen, grouped)
    skipped = [(case.subject, case.reason) for case in report.cases if case.status == "not_run"]
    for reason in dict.fromkeys(reason for _, reason in skipped):
        labels = list(dict.fromkeys(subject.label for subject, why in skipped if why == reason))
        who = ", ".join(labels) if len(labels) <= 3 else f"{len(labels)} RoPEs"
        say(screen, f"Not run ({who}): {reason}", "yellow")
    _print_findings(screen, report, verbose)
    for line in remarks(report, SHOWN_OF_EACH_CODE):
        say(screen, line)
    say(screen, verdict(report), "bold green" if report.passed else "bold red")


def _print_timings(screen: Console, timings: list[Timing]) -> None:
    for work, group in groupby(timings, lambda timing: timing.work):
        rows = list(group)
        # The copy of q and k comes last.
        copy = rows[-1].median_seconds
        say(screen, work, "bold")
        terminal.table(
            screen,
            ["Graph", "Median", "Against stock", "Copies", "Remark"],
            (
                [
                    row.graph,
                    f"{row.median_seconds * 1e6:,.1f} us" if row.median_seconds else "not run",
                    f"{row.speedup:.2f}x" if row.speedup else "",
                    f"{row.median_seconds / copy:.2f}" if row.median_seconds and copy else "",
                    row.remark,
                ]
                for row in rows
            ),
        )
        say(screen)


def _margin_cells(case: CaseResult) -> list[str]:
    return [number(case.error), number(case.budget)]


def _print_cases(screen: Console, group: Group) -> None:
    subject = group.subject
    graph = group.graph
    say(screen, f"{subject.title}: target {subject.target}, on {subject.provider}", "bold")
    if graph:
        for role, interface in (("in", graph.inputs), ("out", graph.outputs)):
            say(screen, f"  {role}: " + "; ".join(f"{name} {shape}" for name, shape in interface.items()))
    terminal.table(
        screen,
        ["Size", "Result", "Error", "Budget", "Worst element"],
        (
            [
                case.size,
                case.status.replace("_", " "),
                *_margin_cells(case),
                f"{case.worst.where} against {case.worst.against}" if case.worst else case.reason[:80],
            ]
            for case in group.cases
        ),
    )
    if graph and graph.safe_position is not None:
        say(screen, f"Largest safe position: {_safe_range(group)}")
    say(screen)


def _safe_range(group: Group) -> str:
    graph = group.graph
    if graph is None or graph.safe_position is None:
        return ""
    lower = graph.fp16_safe_position is not None and graph.fp16_safe_position < graph.safe_position
    return (
        f"{graph.safe_position} ({graph.fp16_safe_position} on an fp16 device)"
        if lower
        else str(graph.safe_position)
    )


def _print_summary(screen: Console, grouped: list[Group]) -> None:
    """A row for each RoPE or file, and a column for each type."""
    targets, providers, dtypes = (
        list(dict.fromkeys(getattr(group.subject, name) for group in grouped))
        for name in ("target", "provider", "dtype")
    )
    say(screen, f"Target {', '.join(targets)}, on {', '.join(providers)}.")
    say(screen, "Under each type is the largest share of its budget that an error took.")
    rows: dict[str, list[Group]] = {}
    for group in grouped:
        rows.setdefault(group.subject.label, []).append(group)
    terminal.table(
        screen,
        ["RoPE" if grouped[0].subject.graph != "model" else "File", "Result", "Cases", *dtypes, "Safe to"],
        (
            [
                label,
                _status(own),
                f"{sum(c.status == 'passed' for g in own for c in g.cases)}/{sum(len(g.cases) for g in own)}",
                *(_share([group for group in own if group.subject.dtype == dtype]) for dtype in dtypes),
                _safe_range(min(own, key=_safe_position)),
            ]
            for label, own in rows.items()
        ),
    )


def _safe_position(group: Group) -> float:
    return math.inf if group.graph is None or group.graph.safe_position is None else group.graph.safe_position


def _status(grouped: list[Group]) -> str:
    statuses = {group.status for group in grouped}
    return next((each for each in ("failed", "passed") if each in statuses), "not run")


def _share(grouped: list[Group]) -> str:
    shares = [group.worst.worst.share for group in grouped if group.worst.worst]
    if shares and _status(grouped) == "passed":
        return f"{max(shares):.0%}"
    return _status(grouped) if grouped else ""


def _print_findings(screen: Console, report: Report, verbose: bool) -> None:
    for code in dict.fromkeys(found.code for found in report.findings):
        alike = [found for found in report.findings if found.code == code]
        say(screen, f"{alike[0].severity}: {code}", "bold red" if alike[0].severity == "error" else "yellow")
        for found in alike[:SHOWN_OF_EACH_CODE]:
            say(screen, f"  {finding_line(found)}")
            if verbose:
                for line in (found.stack or "").splitlines():
                    say(screen, f"    {line}")
        if len(alike) > SHOWN_OF_EACH_CODE:
            say(screen, f"  And {len(alike) - SHOWN_OF_EACH_CODE} more, which the reports list.")
        for remedy in dict.fromkeys(found.remedy for found in alike):
            say(screen, f"  Remedy: {remedy}")
        say(screen, f"  More: rope-export explain {code}")
