"""Prints a report on the terminal: its cases, its findings, what was checked, and the verdict."""

import math
from itertools import groupby

from rich.console import Console

from rope_export.cli import terminal
from rope_export.cli.terminal import say
from rope_export.reports.cases import Group, groups, scientific
from rope_export.reports.findings import counted_line, repeats
from rope_export.reports.remarks import remarks
from rope_export.reports.summary import EVIDENCE_HEADINGS, FILE_HEADINGS, evidence_rows, file_rows, last_line
from rope_export.verdict.results import COPY_NAME, CaseResult, Report, Timing
from rope_export.verdict.runtime_messages import without_runtime_noise

SHOWN_OF_EACH_CODE = 10
# A reason is cut to this length in a table.
REASON_WIDTH = 80
# A table with a timing this long is in milliseconds.
LONG_SECONDS = 0.02


def print_report(screen: Console, report: Report, verbose: bool) -> None:
    grouped = list(groups(report))
    is_one_graph = len({group.subject.title for group in grouped}) == 1
    is_whole_model = any(group.subject.graph == "model" for group in grouped)
    if report.timings:
        _print_timings(screen, report.timings)
    elif verbose or (is_one_graph and not is_whole_model):
        for group in grouped:
            _print_cases(screen, group)
    elif grouped and not is_whole_model:
        _print_summary(screen, grouped)

    _print_not_run(screen, report)
    _print_findings(screen, report, verbose)
    for line in remarks(report, SHOWN_OF_EACH_CODE, brief=not verbose):
        say(screen, line)
    say(screen)
    if len(report.files) > 1:
        terminal.table(screen, FILE_HEADINGS, file_rows(report))
        say(screen)
    terminal.table(screen, EVIDENCE_HEADINGS, evidence_rows(report))
    say(screen, last_line(report), "bold green" if report.passed else "bold red")


def _print_not_run(screen: Console, report: Report) -> None:
    """Print each reason that a case was not run once, with the graphs that it holds for."""
    labels: dict[str, dict[str, None]] = {}
    for case in report.cases:
        if case.status == "not_run":
            labels.setdefault(case.reason, {})[case.subject.label] = None
    for reason, graphs in list(labels.items())[:SHOWN_OF_EACH_CODE]:
        who = ", ".join(graphs) if len(graphs) <= 3 else f"{len(graphs)} graphs"
        say(screen, f"Not run ({who}): {without_runtime_noise(reason)}", "yellow")
    if len(labels) > SHOWN_OF_EACH_CODE:
        say(screen, f"Not run: {len(labels) - SHOWN_OF_EACH_CODE} more, which --verbose lists.", "yellow")


def _print_timings(screen: Console, timings: list[Timing]) -> None:
    for work, group in groupby(timings, lambda timing: timing.work):
        rows = list(group)
        copy = next((row.median_seconds for row in rows if row.graph == COPY_NAME), None)
        is_long = any((row.median_seconds or 0) >= LONG_SECONDS for row in rows)
        unit, per_second = ("ms", 1e3) if is_long else ("us", 1e6)
        say(screen, work, "bold")
        terminal.table(
            screen,
            ["Graph", "Median", "Against stock", "Copies", "Peak memory", "Remark"],
            (
                [
                    row.graph,
                    f"{row.median_seconds * per_second:,.1f} {unit}" if row.median_seconds else "not run",
                    f"{row.speedup:.2f}x" if row.speedup else "",
                    f"{row.median_seconds / copy:.2f}" if row.median_seconds and copy else "",
                    f"{row.peak_bytes / 1e6:,.0f} MB" if row.peak_bytes else "",
                    row.remark,
                ]
                for row in rows
            ),
        )
        say(screen)


def _print_cases(screen: Console, group: Group) -> None:
    subject = group.subject
    say(screen, f"{subject.title}: target {subject.target}, on {subject.provider}", "bold")
    if group.graph:
        for direction, interface in (("in", group.graph.inputs), ("out", group.graph.outputs)):
            tensors = "; ".join(f"{name} {shape}" for name, shape in interface.items())
            say(screen, f"  {direction}: {tensors}")
    terminal.table(
        screen, ["Size", "Result", "Error", "Budget", "Worst element"], map(_case_row, group.cases)
    )
    if safe_range := _safe_range(group):
        say(screen, f"Largest safe position: {safe_range}")
    say(screen)


def _case_row(case: CaseResult) -> list[str]:
    worst = f"{case.worst.where} against {case.worst.against}" if case.worst else case.reason[:REASON_WIDTH]
    return [case.size, case.status.replace("_", " "), scientific(case.error), scientific(case.budget), worst]


def _safe_range(group: Group) -> str:
    graph = group.graph
    if graph is None or graph.safe_position is None:
        return ""
    if graph.fp16_safe_position is not None and graph.fp16_safe_position < graph.safe_position:
        return f"{graph.safe_position} ({graph.fp16_safe_position} on an fp16 device)"
    return str(graph.safe_position)


def _print_summary(screen: Console, grouped: list[Group]) -> None:
    """Print a table with a row for each RoPE, and a column for each type."""
    targets = dict.fromkeys(group.subject.target for group in grouped)
    providers = dict.fromkeys(group.subject.provider for group in grouped)
    dtypes = list(dict.fromkeys(group.subject.dtype for group in grouped))
    say(screen, f"Target {', '.join(targets)}, on {', '.join(providers)}.")
    say(screen, "Under each type is the largest share of its budget that an error took.")

    by_label: dict[str, list[Group]] = {}
    for group in grouped:
        by_label.setdefault(group.subject.label, []).append(group)
    rows = (_summary_row(label, graphs, dtypes) for label, graphs in by_label.items())
    terminal.table(screen, ["RoPE", "Result", "Cases", *dtypes, "Safe to"], rows)


def _summary_row(label: str, graphs: list[Group], dtypes: list[str]) -> list[str]:
    statuses = [case.status for group in graphs for case in group.cases]
    shares = [_share([group for group in graphs if group.subject.dtype == dtype]) for dtype in dtypes]
    least_safe = min(graphs, key=_safe_position)
    return [
        label,
        _status(graphs),
        f"{statuses.count('passed')}/{len(statuses)}",
        *shares,
        _safe_range(least_safe),
    ]


def _safe_position(group: Group) -> float:
    return math.inf if group.graph is None or group.graph.safe_position is None else group.graph.safe_position


def _status(grouped: list[Group]) -> str:
    statuses = {group.status for group in grouped}
    return next((each for each in ("failed", "passed") if each in statuses), "not run")


def _share(grouped: list[Group]) -> str:
    """Return the largest share of its budget that an error took, or the status if they did not all pass."""
    shares = [group.worst.worst.share for group in grouped if group.worst.worst]
    if shares and _status(grouped) == "passed":
        return f"{max(shares):.0%}"
    return _status(grouped) if grouped else ""


def _print_findings(screen: Console, report: Report, verbose: bool) -> None:
    """Print the findings of each code together, and each of their remedies once."""
    for code in dict.fromkeys(found.code for found in report.findings):
        findings = [found for found in report.findings if found.code == code]
        severity = findings[0].severity
        say(screen, f"{severity}: {code}", "bold red" if severity == "error" else "yellow")

        distinct = repeats(findings)
        for alike in distinct[:SHOWN_OF_EACH_CODE]:
            say(screen, f"  {counted_line(alike)}")
            if verbose:
                for line in (alike[0].stack or "").splitlines():
                    say(screen, f"    {line}")
        if len(distinct) > SHOWN_OF_EACH_CODE:
            say(screen, f"  And {len(distinct) - SHOWN_OF_EACH_CODE} more, which the JSON report lists.")

        for remedy in dict.fromkeys(found.remedy for found in findings):
            say(screen, f"  Remedy: {remedy}")
        say(screen, f"  More: rope-export explain {code}")
