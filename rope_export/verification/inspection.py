"""What is learnt from a whole file without a reference: the rules, and its signature."""

import re
from pathlib import Path

import onnx_ir as ir

from rope_export.core import codes
from rope_export.core.findings import finding
from rope_export.core.results import FileSignature, Report, Subject
from rope_export.core.targets import Target
from rope_export.onnx_files.signature import Signature
from rope_export.rules.everything import rule_findings

# Its keys and values are made once, by another file.
CROSS_ATTENTION = re.compile("encoder|cross")
RAISE_THE_RANGE = "Export it with sizes and tables that reach so far, or lower --max-position."
TYPE_NAMES = {ir.DataType.FLOAT16: "fp16", ir.DataType.BFLOAT16: "bf16"}


def file_subject(name: str, model: ir.Model, provider: str, target: Target) -> Subject:
    dtype = TYPE_NAMES.get(model.graph.outputs[0].dtype or ir.DataType.FLOAT, "fp32")
    return Subject(source=name, label=name, dtype=dtype, provider=provider, target=target.name, graph="model")


def apply_rules(
    content: bytes | Path, model: ir.Model, target: Target, subject: Subject, report: Report
) -> None:
    report.cover(subject, "rules")
    for found in rule_findings(content, model, target):
        report.add_finding(subject, found)


def show_signature(signature: Signature, subject: Subject, report: Report) -> None:
    cache: str | None = signature.cache_layout if signature.decodes else None
    if cache and any(entry.only_new for entry in signature.cache):
        cache = f"{cache}, only new keys returned"
    pasts = {info.name for info in signature.inputs if info.shape and not CROSS_ATTENTION.search(info.name)}
    if lost := [entry.past for entry in signature.cache if entry.past in pasts and not entry.present]:
        message = f"No output continues {lost[0]}, so the file cannot generate."
        report.add_finding(
            subject, finding(codes.INTERFACE, message, remedy="Return a present for each past.")
        )
    report.signatures.append(FileSignature(subject.title, **signature.described(), cache=cache))
    if signature.last_position is not None:
        report.notes.append(f"The file takes positions up to {signature.last_position}.")


def require_reach(max_position: int | None, subject: Subject, report: Report) -> None:
    """Whatever kept the checks short of the position that was asked for, the run does not pass."""
    reached = max((each.last_position for each in report.coverage), default=-1)
    if max_position is not None and reached < max_position and report.passed:
        message = f"Position {max_position:,} was asked for, and the file was checked up to {reached:,}."
        report.add_finding(subject, finding(codes.UNTESTED_RANGE, message, remedy=RAISE_THE_RANGE))
