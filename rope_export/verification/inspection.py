"""Checks a whole file without a reference: against the target's rules, and by its inputs and outputs."""

import re

import onnx_ir as ir

from rope_export.core.targets import Target
from rope_export.onnx_files.interface.signature import Signature
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.onnx_files.operator_groups import HALF_TYPE_NAMES
from rope_export.onnx_files.precision import quantized_weight_type
from rope_export.rules.all_rules import rule_findings
from rope_export.rules.validity import Checker
from rope_export.verdict import codes
from rope_export.verdict.coverage import Coverage
from rope_export.verdict.findings import finding
from rope_export.verdict.observations import Observations
from rope_export.verdict.outcomes import RULES, Failed, Passed
from rope_export.verdict.results import FileSignature, Subject

# The keys and values of cross-attention are made once, by another file.
CROSS_ATTENTION = re.compile("encoder|cross")


def file_subject(name: str, model: ir.Model, provider: str, target: Target) -> Subject:
    """Label a quantized file by the type of its weights, and any other by that of its first output."""
    dtype = quantized_weight_type(model)
    if not dtype:
        output_type = model.graph.outputs[0].dtype or ir.DataType.FLOAT
        dtype = HALF_TYPE_NAMES.get(output_type, "fp32")
    return Subject(source=name, label=name, dtype=dtype, provider=provider, target=target.name, graph="model")


def apply_rules(
    file: OnnxFile, target: Target, subject: Subject, checker: Checker | None = None
) -> Observations:
    """Check a file that has been written against the target's rules. Targets may share a `checker`."""
    assert file.content is not None
    observed = Observations()
    observed.add_findings(RULES, rule_findings(file.content, file.model, target, checker))
    observed.outcomes.append(Passed(RULES, Coverage(subject.title, "rules")))
    return observed


def inspect_signature(signature: Signature, subject: Subject) -> Observations:
    """Describe the file's inputs and outputs, and report a past that no output continues."""
    cache = _describe_cache(signature)
    observed = Observations(signatures=[FileSignature(subject.title, **signature.described(), cache=cache)])

    pasts = {info.name for info in signature.inputs if info.shape and not CROSS_ATTENTION.search(info.name)}
    lost_pasts = [entry.past for entry in signature.cache if entry.past in pasts and not entry.present]
    if lost_pasts:
        message = f"No output continues {lost_pasts[0]}, so the file cannot generate."
        fault = finding(codes.INTERFACE, message, remedy="Return a present for each past.")
        observed.outcomes.append(Failed(RULES, fault))

    if signature.last_position is not None:
        observed.notes.append(f"The file takes positions up to {signature.last_position}.")
    return observed


def _describe_cache(signature: Signature) -> str | None:
    description: str | None = signature.cache_layout if signature.decodes else None
    if description and any(entry.only_new for entry in signature.cache):
        description += ", only new keys returned"
    if description and signature.recycles_cache:
        description += ", over its oldest entries once it is full"
    return description
