"""What `check` does to a file without a model: the rules, real runs, and a look for its RoPE."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from rope_export.core import codes
from rope_export.core.errors import RunError
from rope_export.core.findings import finding
from rope_export.core.results import Report, Subject
from rope_export.core.sizes import Size
from rope_export.core.targets import Target
from rope_export.detect.angles import angle_findings
from rope_export.detect.sites import describe, probe_runs, survey
from rope_export.onnx_files.feeding import Feeder, Probe
from rope_export.onnx_files.reading import OpenModel, compute_type
from rope_export.verification.running import FileRunner

TYPE_NAMES = {ir.DataType.FLOAT: "fp32", ir.DataType.FLOAT16: "fp16", ir.DataType.BFLOAT16: "bf16"}
NOT_COMPARED = (
    "No numbers were compared. The file was only inspected and run; add --against MODEL to compare."
)


def file_subject(name: str, model: ir.Model, provider: str, target: Target) -> Subject:
    dtype = TYPE_NAMES.get(model.graph.outputs[0].dtype or compute_type(model), "fp32")
    return Subject(source=name, label=name, dtype=dtype, provider=provider, target=target.name, graph="model")


def run_sizes(runner: FileRunner, feeder: Feeder, sizes: Sequence[Size]) -> None:
    for size in sizes:
        outputs = runner.run(size, feeder.feeds(Probe(size)))
        floats = {name: array for name, array in (outputs or {}).items() if array.dtype.kind in "fV"}
        if spoilt := [name for name, array in floats.items() if np.isnan(array.astype(np.float32)).any()]:
            runner.ledger.failed(size, finding(codes.MISMATCH, f"At {size}, {spoilt[0]} holds NaN."))
        elif outputs is not None:
            runner.ledger.ran(size, "ran; no numbers were compared")


def add_ruined_angles(source: OpenModel, subject: Subject, fp16_device: bool, report: Report) -> None:
    feeder = Feeder(source.model)
    single = [size for size in feeder.sizes() if size.batch == feeder.sizes()[0].batch]
    for found in angle_findings(source, feeder, single):
        report.add_finding(subject, replace(found, severity="error") if fp16_device else found)


def look_inside(source: OpenModel, subject: Subject, fp16_device: bool, report: Report) -> None:
    """Adds the RoPEs that the file holds, and the angles that fp16 would ruin."""
    feeder = Feeder(source.model)
    try:
        add_ruined_angles(source, subject, fp16_device, report)
        try:
            rotations = survey(source, probe_runs(feeder))
        except RunError:  # perhaps only at a batch above 1
            rotations = survey(source, probe_runs(feeder)[:1])
    except RunError as error:
        report.notes.append(f"The search for RoPE and for large angles was not run. {error}")
        return
    report.ropes = [describe(site) for site in rotations.sites]
    if not rotations.sites:
        report.notes.append("No RoPE was found in the file.")
