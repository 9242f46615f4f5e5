"""Findings as lines of text. Those that differ only in their node, their layer or their graph are counted."""

import re
from collections.abc import Iterable, Sequence

from rope_export.core.sizes import counted
from rope_export.verdict.findings import Finding

# As in "past_key_values.7.key".
LAYER_NUMBER = re.compile(r"(?<=[a-z]\.)\d+(?=\.[a-z])")


def finding_line(found: Finding) -> str:
    """Return a finding with its graph, and with the node and the line of Python that it points to."""
    return f"{found.subject}: {found.message}{_place(found)}"


def repeats(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Group the findings that say the same, in the order of the first of each."""
    grouped: dict[tuple[str, str, str], list[Finding]] = {}
    for found in findings:
        message = LAYER_NUMBER.sub("N", found.message)
        grouped.setdefault((found.code, found.severity, message), []).append(found)
    return list(grouped.values())


def counted_line(alike: Sequence[Finding]) -> str:
    """Return one line for findings that say the same."""
    first = alike[0]
    subjects = list(dict.fromkeys(found.subject for found in alike))
    who = first.subject
    if len(subjects) > 1:
        who += f" and {counted(len(subjects) - 1, 'other graph')}"
    times = f" This was found {len(alike):,} times." if len(alike) > len(subjects) else ""
    return f"{who}: {first.message}{_place(first)}{times}"


def _place(found: Finding) -> str:
    node = f" Node {found.node}." if found.node else ""
    location = f" From {found.location}." if found.location else ""
    return node + location
