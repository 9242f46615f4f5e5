"""Wording that the terminal and every report share."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from rope_export.core.findings import Finding
from rope_export.core.results import CaseResult, FoundRope, GraphResult, Report, Subject


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.1e}"


@dataclass(frozen=True)
class Group:
    """The cases of one graph."""

    subject: Subject
    cases: list[CaseResult]
    graph: GraphResult | None
    status: str

    @property
    def worst(self) -> CaseResult:
        def badness(case: CaseResult) -> tuple[bool, float]:
            return case.status == "failed", case.worst.share if case.worst else -1

        return max(self.cases, key=badness)

    @property
    def tally(self) -> str:
        return f"{sum(case.status == 'passed' for case in self.cases)}/{len(self.cases)}"


def groups(report: Report) -> Iterator[Group]:
    graphs = {graph.subject: graph for graph in report.graphs}
    faulty = {found.subject for found in report.findings if found.severity == "error"}
    for subject, members in itertools.groupby(report.cases, lambda case: case.subject):
        cases = list(members)
        statuses = {case.status for case in cases}
        failed = "failed" in statuses or subject.title in faulty
        status = "failed" if failed else "passed" if "passed" in statuses else "not_run"
        yield Group(subject, cases, graphs.get(subject), status)


def verdict(report: Report) -> str:
    statuses = [case.status for case in report.cases]
    counts = ", ".join(f"{statuses.count(s)} {s.replace('_', ' ')}" for s in ("passed", "failed", "not_run"))
    return f"{'PASSED' if report.passed else 'FAILED'}. Cases: {counts}. Findings: {len(report.findings)}."


def remarks(report: Report, limit: int | None = None) -> Iterator[str]:
    """Everything but the cases and the findings, a line each. `limit` shortens the long lists."""
    for heading, lines in (
        ("Found", [_rope_line(rope) for rope in report.ropes]),
        ("Changed", report.changed),
        ("Left alone", report.left_alone),
    ):
        yield from (f"{heading}: {line}." for line in lines[:limit])
        if limit and len(lines) > limit:
            yield f"{heading}: {len(lines) - limit} more, which the reports list."
    yield from (f"Note: {note}" for note in report.notes)
    if report.ignored:
        yield f"Ignored on request: {', '.join(report.ignored)}."
    yield from (f"Wrote {path}" for path in report.written)


def finding_line(found: Finding) -> str:
    place = f" Node {found.node}." * bool(found.node) + f" From {found.location}." * bool(found.location)
    return f"{found.subject}: {found.message}{place}"


def _rope_line(rope: FoundRope) -> str:
    facts = [f"{rope.pairing} pairing", f"{rope.rotated_channels} of {rope.head_dim} channels"]
    facts += ["prefix tokens passed through"] * rope.prefix_tokens
    if rope.frequencies is None or rope.axes is None:
        facts.append("tables that are constants or whose frequencies are not fixed")
    else:
        facts += [f"{max(rope.axes) + 1} position axes"] * any(rope.axes)
        facts += [f"theta {rope.theta:g}"] if rope.theta else []
        facts += [
            f"frequencies {rope.frequencies[0]:.4g} to {rope.frequencies[-1]:.4g}",
            f"amplitude {rope.amplitude:.5g}",
        ]
    return f"{len(rope.outputs)} rotations with {', '.join(facts)}"
