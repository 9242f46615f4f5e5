"""The Markdown report, for a CI job's summary or a pull request."""

import re
from collections.abc import Iterable, Iterator, Sequence

from rope_export.reports.cases import groups, scientific
from rope_export.reports.escaping import printable
from rope_export.reports.findings import counted_line, repeats
from rope_export.reports.remarks import remarks
from rope_export.reports.summary import EVIDENCE_HEADINGS, FILE_HEADINGS, evidence_rows, file_rows, last_line
from rope_export.verdict.results import Report

MAX_FINDINGS = 100


def to_markdown(report: Report) -> str:
    lines = [f"## rope-export: {last_line(report)}", ""]
    findings = repeats(report.findings)
    for alike in findings[:MAX_FINDINGS]:
        first = alike[0]
        lines.append(
            f"- **{first.severity}: {first.code}.** {_code(counted_line(alike))} {_code(first.remedy)}"
        )
    if len(findings) > MAX_FINDINGS:
        lines.append(f"- And {len(findings) - MAX_FINDINGS} more, which the JSON report lists.")
    lines += [f"- {_code(line)}" for line in remarks(report, MAX_FINDINGS)]

    if len(report.files) > 1:
        lines += _table(FILE_HEADINGS, ([_code(path), *cells] for path, *cells in file_rows(report)))
    lines += _table(
        EVIDENCE_HEADINGS, ([_code(row.what), row.result, _code(row.detail)] for row in evidence_rows(report))
    )
    lines += _table(("Graph", "Size", "Result", "Error", "Budget", "Remark"), _case_rows(report))
    return "\n".join(lines) + "\n"


def _case_rows(report: Report) -> Iterator[list[str]]:
    """Yield every case of a lone graph. Of several, yield those that did not pass, or else the closest."""
    grouped = list(groups(report))
    for group in grouped:
        cases = group.cases
        if len(grouped) > 1:
            cases = [case for case in cases if case.status != "passed"] or [group.worst]
        for case in cases:
            status = case.status.replace("_", " ")
            numbers = [scientific(case.error), scientific(case.budget)]
            yield [_code(group.subject.title), _code(case.size), status, *numbers, _code(case.reason)]


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"

    return ["", line(headings), "|" + "---|" * len(headings), *map(line, rows)]


def _code(text: str) -> str:
    """Put text in a code span, the only place where GitHub leaves links, mentions and emoji names alone."""
    text = printable(text)
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * (longest_run + 1)
    return f"{fence} {text} {fence}" if text else ""
