"""Checks a whole file without a reference: against the target's rules, and by its inputs and outputs."""

import onnx_ir as ir

from rope_export.core.errors import RunError
from rope_export.core.targets import Target
from rope_export.detect.sites import Detection
from rope_export.onnx_files.interface.signature import Role, Signature
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.onnx_files.operator_groups import HALF_TYPE_NAMES
from rope_export.onnx_files.precision import quantized_weight_type
from rope_export.rules.all_rules import rule_findings
from rope_export.rules.validity import Checker
from rope_export.runtimes.ort import open_session
from rope_export.verdict import codes
from rope_export.verdict.coverage import Coverage
from rope_export.verdict.findings import analysis_finding, finding, run_finding
from rope_export.verdict.observations import Observations
from rope_export.verdict.outcomes import NO_ROTATION, RULES, RUNS, Failed, Passed
from rope_export.verdict.results import FileSignature, Subject

FLAG_NOTE = (
    "The input {} is one truth value, as TorchScript's exporter makes of an argument's default. "
    "It was fed False, and the verdict is for that alone."
)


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

    # The keys and values of cross-attention are made once, and may come from another file.
    pasts = {info.name for info in signature.inputs if info.shape and "source" not in info.axes}
    lost_pasts = [entry.past for entry in signature.cache if entry.past in pasts and not entry.present]
    if lost_pasts:
        message = f"No output continues {lost_pasts[0]}, so the file cannot generate."
        fault = finding(codes.INTERFACE, message, remedy="Return a present for each past.")
        observed.outcomes.append(Failed(RULES, fault))

    observed.notes += [FLAG_NOTE.format(info.name) for info in signature.having(Role.FLAG)]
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


def inspect_absence_of_rope(found: Detection | None, error: RunError | None) -> Observations:
    """Report any rotation in a part of a model that has none."""
    if found is None:
        return Observations(warnings=[analysis_finding(error or RunError(""), "The search for rotations")])
    rotations = [rotation for site in found.sites for rotation in site.rotations]
    if not rotations:
        return Observations()
    message = "The file rotates, and this part of the model has no RoPE."
    fault = finding(codes.ROPE_LAYERS, message, rotations[0].node, "Check that this is the file's own model.")
    return Observations(outcomes=[Failed(NO_ROTATION, fault)])


def inspect_loading(file: OnnxFile) -> Observations:
    """Report a file that onnxruntime does not load."""
    try:
        open_session(file)
    except RunError as error:
        return Observations(outcomes=[Failed(RUNS, run_finding(error, "The runtime cannot load it"))])
    return Observations()
