"""The verdict in words: a table of what was checked and how far, and one short last line."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from rope_export.verdict.codes import Severity
from rope_export.verdict.coverage import Coverage
from rope_export.verdict.results import Report

# The last line names at most so many codes of each kind. The findings above it have them all.
MOST_CODES = 3
EVIDENCE_HEADINGS = ("Evidence", "Result", "Detail")
FILE_HEADINGS = ("File", "Part", "Type", "Target", "Result", "Not checked", "SNR")


class EvidenceRow(NamedTuple):
    what: str
    result: str
    # How far it was checked, or why it was not.
    detail: str


def last_line(report: Report) -> str:
    """Return the verdict, with what it does not cover ahead of what it does."""
    if report.refused:
        return "REFUSED. Nothing was checked."
    sentences = ["PASSED" if report.passed else "FAILED"]
    if errors := _codes(report, "error"):
        sentences.append(f"Errors: {errors}")
    if report.passed and report.not_checked:
        names = dict.fromkeys(gap.what for gap in report.not_checked)
        sentences.append(f"Not checked: {', '.join(names)}")
    if ignored := _codes(report, "ignored"):
        sentences.append(f"Ignored: {ignored}")
    sentences.append(f"Checked: {', '.join(report.checked) or 'nothing'}")
    return ". ".join(sentences) + "."


def evidence_rows(report: Report) -> list[EvidenceRow]:
    """Return a row for each kind of evidence and each vendor's tool, and one that counts the cases."""
    rows = []
    for evidence in report.checked:
        if evidence in report.failed:
            rows.append(EvidenceRow(evidence, "failed", ""))
        else:
            coverages = [coverage for coverage in report.coverage if coverage.evidence == evidence]
            rows.append(EvidenceRow(evidence, "checked", _reach(coverages)))
    for gap in report.not_checked:
        rows.append(EvidenceRow(gap.what, "not checked", gap.reason))
    for run in report.tools:
        tool = f"{run.tool} for {run.chip}" if run.chip else run.tool
        rows.append(EvidenceRow(tool, run.status.replace("_", " "), run.remark))
    if report.cases:
        counts = Counter(case.status.replace("_", " ") for case in report.cases)
        detail = ", ".join(
            f"{counts[status]} {status}" for status in ("passed", "failed", "not run") if counts[status]
        )
        rows.append(EvidenceRow("cases", str(len(report.cases)), detail))
    return list(dict.fromkeys(rows))


def file_rows(report: Report) -> list[list[str]]:
    """Return a row for each file and target."""
    has_several_targets = len({file.target for file in report.files}) > 1
    rows = []
    for file in report.files:
        result = "refused" if file.refused else "passed" if file.passed else "failed"
        part = file.part if file.has_rope else f"{file.part}, no RoPE".lstrip(", ")
        ratio = "" if file.signal_to_noise is None else f"{file.signal_to_noise:.1f} dB"
        target = file.target if has_several_targets else ""
        not_checked = [
            kind for kind in file.possible_evidence if kind not in file.checked and not file.refused
        ]
        rows.append([file.path, part, file.dtype, target, result, ", ".join(not_checked), ratio])
    return rows


def _codes(report: Report, severity: Severity) -> str:
    names = list(dict.fromkeys(found.code for found in report.findings if found.severity == severity))
    shown = ", ".join(names[:MOST_CODES])
    return f"{shown} and {len(names) - MOST_CODES} more" if len(names) > MOST_CODES else shown


def _reach(coverages: list[Coverage]) -> str:
    """Say how far a kind of evidence goes. With several graphs, that is as far as it goes for them all."""
    position = _least(coverage.max_position for coverage in coverages)
    tokens = _least(coverage.max_tokens for coverage in coverages)
    height = _least(coverage.max_height for coverage in coverages)
    width = _least(coverage.max_width for coverage in coverages)

    parts = []
    if position is not None:
        parts.append(f"positions 0 to {position:,}")
        # A far position can be given to a short sequence.
        if tokens is not None and tokens <= position:
            parts.append(f"sequences of up to {tokens:,} tokens")
    if height is not None:
        parts.append(f"the highest grid has {height:,} rows, and the widest {width:,} columns")
    if any(coverage.cached_steps for coverage in coverages):
        parts.append("cached steps")
    return ", ".join(parts)


def _least(values: Iterable[int | None]) -> int | None:
    return min((value for value in values if value is not None), default=None)
