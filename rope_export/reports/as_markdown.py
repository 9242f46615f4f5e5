"""The Markdown report, for a CI job's summary or a pull request."""

import re

from rope_export.reports.escaping import printable
from rope_export.reports.text import finding_line, groups, number, remarks, verdict
from rope_export.verdict.results import Report

MAX_FINDINGS = 100


def to_markdown(report: Report) -> str:
    lines = [f"## rope-export: {verdict(report)}", ""]
    for found in report.findings[:MAX_FINDINGS]:
        lines.append(
            f"- **{found.severity}: {found.code}.** {_code(finding_line(found))} {_code(found.remedy)}"
        )
    if len(report.findings) > MAX_FINDINGS:
        lines.append(f"- And {len(report.findings) - MAX_FINDINGS} more, which the JSON report lists.")
    lines += [f"- {_code(line)}" for line in remarks(report, MAX_FINDINGS)]
    lines += ["", "| Graph | Size | Result | Error | Budget | Remark |", "|---|---|---|---|---|---|"]
    grouped = list(groups(report))
    for group in grouped:
        exceptions = [case for case in group.cases if case.status != "passed"]
        for case in group.cases if len(grouped) == 1 else exceptions or [group.worst]:
            cells = [_code(group.subject.title), _code(case.size), case.status.replace("_", " ")]
            cells += [number(case.error), number(case.budget), _code(case.reason)]
            lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines) + "\n"


def _code(text: str) -> str:
    """Only in a code span does GitHub leave links, mentions and emoji names alone."""
    text = printable(text)
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if text else ""
