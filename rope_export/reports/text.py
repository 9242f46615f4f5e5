"""Wording that the terminal and every report share."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from rope_export.core.sizes import counted, named_layers
from rope_export.verdict.coverage import Coverage
from rope_export.verdict.findings import Finding
from rope_export.verdict.results import (
    CaseResult,
    CheckedFile,
    FileSignature,
    FoundRope,
    GraphResult,
    Report,
    Subject,
    ToolRun,
)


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
    """The last line: what the verdict is, and on what evidence."""
    if report.refused:
        return "REFUSED. Nothing was checked."
    statuses = [case.status for case in report.cases]
    counts = ", ".join(f"{statuses.count(s)} {s.replace('_', ' ')}" for s in ("passed", "failed", "not_run"))
    reaches = {each: _reach([c for c in report.coverage if c.evidence == each]) for each in report.checked}
    parts = [
        f"{', '.join(kinds)} ({reach})" if reach else ", ".join(kinds)
        for reach, kinds in itertools.groupby(reaches, reaches.__getitem__)
    ]
    outcome = "PASSED" if report.passed else "FAILED"
    checked = "; ".join(parts) or "nothing"
    tools = "".join(f" {line}." for line in dict.fromkeys(map(_tool_line, report.tools)))
    gaps = f" Not checked: {_gaps(report)}." if report.passed and report.not_checked else ""
    ignored = dict.fromkeys(found.code for found in report.findings if found.severity == "ignored")
    gaps += f" Ignored: {', '.join(ignored)}." if ignored else ""
    return f"{outcome}.{gaps} Checked: {checked}.{tools} Cases: {counts}. Findings: {len(report.findings)}."


def _gaps(report: Report) -> str:
    """Such as "rope, outputs (no --against); the vendor's tool (not installed)"."""
    by_reason: dict[str, list[str]] = {}
    for not_checked in report.not_checked:
        by_reason.setdefault(not_checked.reason, []).append(not_checked.what)
    return "; ".join(f"{', '.join(names)} ({reason})" for reason, names in by_reason.items())


def _tool_line(run: ToolRun) -> str:
    tool = f"{run.tool} for {run.chip}" if run.chip else run.tool
    verb = {"ran": "Ran on", "compiled": "Compiled by", "failed": "Refused by", "not_run": "Not run on"}[
        run.status
    ]
    return f"{verb} {tool}{f': {run.remark}' if run.remark else ''}"


def _cpu_lines(report: Report) -> Iterator[str]:
    """By operator. The JSON report names each node."""
    for tool in dict.fromkeys(run.tool for run in report.tools if run.left_on_cpu):
        nodes = [node for run in report.tools if run.tool == tool for node in run.left_on_cpu]
        counts = Counter(node.rpartition("(")[2].rstrip(")") for node in nodes)
        yield f"by {tool}, {', '.join(f'{count} {name}' for name, count in counts.most_common())}"


def _reach(coverage: list[Coverage]) -> str:
    """Of several graphs, the least that each reaches."""

    def least(field: str) -> str:
        values = {getattr(each, field) for each in coverage} - {None}
        return "" if not values else f"{min(values):,}" if len(values) == 1 else f"{min(values):,} or more"

    parts = []
    if last := least("max_position"):
        parts.append(f"positions 0 to {last}")
        if any(
            each.max_position and each.max_tokens and each.max_tokens <= each.max_position
            for each in coverage
        ):
            parts.append(f"up to {least('max_tokens')} tokens")
    if height := least("max_height"):
        parts.append(f"grids up to {height} high and {least('max_width')} wide")
    if any(each.cached_steps for each in coverage):
        parts.append("cached steps")
    return ", ".join(parts)


def _signature_lines(signature: FileSignature) -> Iterator[str]:
    """Tensors that differ only in a layer's number share a line."""
    tensors = {
        re.sub(r"\d+", "N", name) if "past" in role else name: role for name, role in signature.inputs.items()
    }
    yield "; ".join(f"{name} as {role}" for name, role in tensors.items())
    if signature.cache:
        yield f"the cache is {signature.cache}"


def _fed_lines(report: Report) -> Iterator[str]:
    """They name their file only where the files differ."""
    lines = {signature.subject: tuple(_signature_lines(signature)) for signature in report.signatures}
    if len(alike := set(lines.values())) == 1:
        yield from alike.pop()
    else:
        yield from (f"{subject}: {line}" for subject, own in lines.items() for line in own)


def remarks(report: Report, limit: int | None = None) -> Iterator[str]:
    """Everything but the cases and the findings, a line each. `limit` shortens the long lists."""
    for heading, lines in (
        ("File", [_file_line(file) for file in report.files]),
        ("Fed", list(_fed_lines(report))),
        ("Found", [rope_line(rope) for rope in report.ropes]),
        ("Left on the CPU", list(_cpu_lines(report))),
        ("Changed", report.changed),
        ("Left alone", report.left_alone),
    ):
        yield from (f"{heading}: {line}." for line in lines[:limit])
        if limit and len(lines) > limit:
            yield f"{heading}: {len(lines) - limit} more, which the reports list."
    ratios = [f"{name} {ratio:.1f} dB" for name, ratio in report.signal_to_noise.items()]
    if ratios:
        yield f"Lowest signal-to-noise ratio against eager PyTorch: {', '.join(ratios[:limit])}."
    if report.refused:
        yield f"Refused: {report.refused}"
    yield from (f"Note: {note}" for note in report.notes)
    if report.ignored:
        yield f"Ignored on request: {', '.join(report.ignored)}."
    yield from (f"Wrote {path}" for path in report.written)


def _file_line(file: CheckedFile) -> str:
    if file.refused:
        return f"{file.path} was refused for {file.target}, and nothing was checked"
    outcome = "passed" if file.passed else "failed"
    return f"{file.path} {outcome} for {file.target}; checked {', '.join(file.checked)}; sha256 {file.sha256}"


def finding_line(found: Finding) -> str:
    parts = [f"{found.subject}: {found.message}"]
    if found.node:
        parts.append(f"Node {found.node}.")
    if found.location:
        parts.append(f"From {found.location}.")
    return " ".join(parts)


def rope_line(rope: FoundRope) -> str:
    facts = [f"{rope.pairing} pairing", f"{rope.rotated_channels} of {rope.head_dim} channels"]
    if rope.prefix_tokens:
        facts.append("prefix tokens passed through")
    if rope.tables_are_inputs:
        facts.append("tables that are inputs")
    elif rope.frequencies is None or rope.axes is None:
        facts.append("tables that are constants or whose frequencies are not fixed")
    else:
        if any(rope.axes):
            facts.append(f"{max(rope.axes) + 1} position axes")
        if rope.theta:
            facts.append(f"theta {rope.theta:g}")
        facts += [
            f"frequencies {rope.frequencies[0]:.4g} to {rope.frequencies[-1]:.4g}",
            f"amplitude {rope.amplitude:.5g}",
        ]
    limits = {
        "other frequencies past {:,} tokens": rope.threshold,
        "irregular positions from {:,} on": rope.irregular_from,
        "tables up to position {:,}": rope.max_position,
    }
    facts += [text.format(value) for text, value in limits.items() if value is not None]
    where = f" in {named_layers(rope.layers)}" if rope.layers else ""
    where = f"{where} of {rope.subject}" if rope.subject else where
    return f"{counted(len(rope.outputs), 'rotation')}{where} with {', '.join(facts)}"
