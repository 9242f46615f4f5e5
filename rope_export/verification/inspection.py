"""What is learnt from a whole file without a reference: the rules, its signature, and the RoPE inside it."""

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from rope_export.core.errors import RunError
from rope_export.core.findings import analysis_finding
from rope_export.core.results import FileSignature, Report, Subject
from rope_export.core.targets import Target
from rope_export.detect.angles import angle_findings
from rope_export.detect.probes import probe_feeds
from rope_export.detect.sites import describe, detect_rope
from rope_export.onnx_files.feeding import Feeder
from rope_export.onnx_files.reading import OpenModel
from rope_export.onnx_files.signature import Signature
from rope_export.rules.everything import rule_findings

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
    report.signatures.append(FileSignature(subject.title, **signature.described(), cache=cache))
    if signature.last_position is not None:
        report.notes.append(f"The file takes positions up to {signature.last_position}.")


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
