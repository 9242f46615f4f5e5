"""What is learnt from a whole file without a reference: the rules, its signature, and the RoPE inside it."""

import re
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from rope_export.core import codes
from rope_export.core.errors import RunError
from rope_export.core.findings import analysis_finding, finding
from rope_export.core.results import FileSignature, Report, Subject
from rope_export.core.targets import Target
from rope_export.detect.angles import angle_findings
from rope_export.detect.probes import probe_feeds
from rope_export.detect.sites import describe, detect_rope
from rope_export.onnx_files.feeding import Feeder
from rope_export.onnx_files.reading import OpenModel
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


def look_inside(
    source: OpenModel, feeder: Feeder, subject: Subject, fp16_device: bool, report: Report, ropes: bool = True
) -> None:
    """Adds the angles that fp16 would ruin, and the RoPEs that the file holds."""
    work, needed = "The search for large angles", fp16_device
    try:
        feeds = probe_feeds(source, feeder)
        for found in angle_findings(source, feeder, feeds[0]):
            report.add_finding(subject, replace(found, severity="error") if fp16_device else found)
        work, needed = "The search for RoPE", False
        if ropes:
            report.ropes = [describe(site) for site in detect_rope(source, feeder.signature, feeds).sites]
            report.notes += [] if report.ropes else ["No RoPE was found in the file."]
    except RunError as error:
        report.add_finding(subject, analysis_finding(error, work, needed))
