"""The JSON report. docs/formats.md describes it; fields are only ever added."""

import json
import math
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from rope_export.verdict.results import CaseResult, Report

SCHEMA = 1
LIBRARIES = ("rope-export", "torch", "onnx", "onnxscript")


def to_json(report: Report) -> str:
    document = {
        "schema": SCHEMA,
        "passed": report.passed,
        "refused": report.refused,
        "files": [asdict(file) for file in report.files],
        "checked": report.checked,
        "failed": report.failed,
        "not_checked": [asdict(not_checked) for not_checked in report.not_checked],
        "coverage": [asdict(coverage) for coverage in report.coverage],
        "signatures": [asdict(signature) for signature in report.signatures],
        "findings": [asdict(found) for found in report.findings],
        "cases": [_case(case) for case in report.cases],
        "graphs": [asdict(graph) for graph in report.graphs],
        "notes": report.notes,
        "written": report.written,
        "timings": [asdict(timing) for timing in report.timings],
        "ropes": [asdict(rope) for rope in report.ropes],
        "signal_to_noise": report.signal_to_noise,
        "tools": [asdict(run) for run in report.tools],
        "changed": report.changed,
        "left_alone": report.left_alone,
        "ignored": report.ignored,
        "versions": {name: version(name) for name in LIBRARIES},
    }
    return json.dumps(_finite(document), indent=1, allow_nan=False) + "\n"


def _case(case: CaseResult) -> dict[str, Any]:
    return asdict(case.subject) | {
        "size": case.size,
        "status": case.status,
        "error": case.error,
        "budget": case.budget,
        "where": case.worst.where if case.worst else None,
        "reason": case.reason,
        "comparisons": [asdict(margin) for margin in case.comparisons],
    }


def _finite(value: Any) -> Any:
    """Replace each NaN and infinity by null, since JSON has neither."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
