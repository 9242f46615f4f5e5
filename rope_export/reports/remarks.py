"""The lines of a report that are neither a case, a finding nor the verdict."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from rope_export.core.sizes import counted, named_layers
from rope_export.verdict.results import (
    CheckedFile,
    FileSignature,
    FoundRope,
    Report,
)


def _cpu_lines(report: Report) -> Iterator[str]:
    """Yield the nodes that each tool left to the CPU, counted by operator. The JSON report names them."""
    for tool in dict.fromkeys(run.tool for run in report.tools if run.left_on_cpu):
        nodes = [node for run in report.tools if run.tool == tool for node in run.left_on_cpu]
        counts = Counter(node.rpartition("(")[2].rstrip(")") for node in nodes)
        yield f"by {tool}, {', '.join(f'{count} {name}' for name, count in counts.most_common())}"


def _signature_lines(signature: FileSignature) -> Iterator[str]:
    """Yield the role of each input. The pasts of all layers share one entry."""
    tensors = {
        re.sub(r"\d+", "N", name) if "past" in role else name: role for name, role in signature.inputs.items()
    }
    yield "; ".join(f"{name} as {role}" for name, role in tensors.items())
    if signature.cache:
        yield f"the cache is {signature.cache}"


def _fed_lines(report: Report) -> Iterator[str]:
    """Yield how the files were fed. A line names its file only where the files differ."""
    by_file = {signature.subject: tuple(_signature_lines(signature)) for signature in report.signatures}
    distinct = set(by_file.values())
    if len(distinct) == 1:
        yield from distinct.pop()
        return
    for subject, lines in by_file.items():
        for line in lines:
            yield f"{subject}: {line}"


def remarks(report: Report, limit: int | None = None, brief: bool = False) -> Iterator[str]:
    """Yield what was read, changed and written, a line each.

    Args:
        report: The report.
        limit: The most lines of each kind.
        brief: Whether to leave out how the files were fed, and their hashes.
    """
    sections = {
        "File": [_file_line(file) for file in report.files if not brief],
        "Fed": [] if brief else list(_fed_lines(report)),
        "Found": [rope_line(rope) for rope in report.ropes],
        "Left on the CPU": list(_cpu_lines(report)),
        "Changed": _counted_by_place(report.changed),
        "Left alone": _counted_by_place(report.left_alone),
    }
    for heading, lines in sections.items():
        for line in lines[:limit]:
            yield f"{heading}: {line}."
        if limit and len(lines) > limit:
            yield f"{heading}: {len(lines) - limit} more, which the JSON report lists."

    ratios = [f"{name} {ratio:.1f} dB" for name, ratio in report.signal_to_noise.items()]
    if ratios and not (brief and len(report.files) > 1):
        yield f"Lowest signal-to-noise ratio against eager PyTorch: {', '.join(ratios[:limit])}."
    if report.refused:
        yield f"Refused: {report.refused}"
    for note in _counted_by_file(report.notes, report.files) if brief else report.notes:
        yield f"Note: {note}"
    if report.ignored:
        yield f"Ignored on request: {', '.join(report.ignored)}."
    for path in report.written:
        yield f"Wrote {path}"


def _counted_by_place(lines: Iterable[str]) -> list[str]:
    """Join the lines of the form "place: what" that say the same of several places."""
    places: dict[str, list[str]] = {}
    for line in lines:
        places.setdefault(line.partition(": ")[2] or line, []).append(line)
    return [
        first if not others else f"{first}; the same in {counted(len(others), 'more place')}"
        for first, *others in places.values()
    ]


def _counted_by_file(notes: Iterable[str], files: Sequence[CheckedFile]) -> list[str]:
    """Give a note once, without the names of the files, if every file has it."""
    by_text: dict[str, list[str]] = {}
    for note in notes:
        texts = (note.removeprefix(f"{file.path}: ") for file in files)
        by_text.setdefault(min(texts, key=len, default=note), []).append(note)
    lines = []
    for text, alike in by_text.items():
        lines += [text] if len(alike) == len(files) else alike
    return lines


def _file_line(file: CheckedFile) -> str:
    if file.refused:
        return f"{file.path} was refused for {file.target}, and nothing was checked"
    outcome = "passed" if file.passed else "failed"
    return f"{file.path} {outcome} for {file.target}; checked {', '.join(file.checked)}; sha256 {file.sha256}"


def rope_line(rope: FoundRope) -> str:
    """Describe a RoPE that was found in a file."""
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
