"""`export`: write one graph, once those very bytes have passed verification."""

import os
from pathlib import Path

from rope_export.core.dtypes import parse_dtype
from rope_export.graphs.plan import Plan
from rope_export.jobs.rope_graph import Job, max_position_for, parse_graph
from rope_export.onnx_files.output_kinds import written_by
from rope_export.onnx_files.writing import replacing_model
from rope_export.request.gate import Gate, Shape
from rope_export.request.options import ExportOptions, taking
from rope_export.sources.resolve import load, only_one
from rope_export.system.files import write_whole
from rope_export.system.protection import writing
from rope_export.system.stages import stage
from rope_export.verdict.results import Report
from rope_export.verification.rope_graphs.device_data import require_test_data_folder, write_test_data


@taking(ExportOptions)
def export(options: ExportOptions) -> Report:
    """Write `output` if the report passes. Otherwise nothing is written, and an older file stays.

    Raises RequestError where the command line ends with status 2.
    """
    path, kind, dtype = Path(options.output), parse_graph(options.graph), parse_dtype(options.dtype)
    gate, shape, test_data = Gate.of(options), Shape.of(options), options.test_data
    with writing([(path, written_by("export"))], options.force):
        if test_data is not None:
            require_test_data_folder(Path(test_data), path, options.force)
        variant = only_one(load(options.source, part=options.part, layer_type=options.layer_type))
    fixed = shape.fixed_size(variant, kind)
    last = max_position_for(variant, gate.target, gate.max_position, [fixed] if fixed else [])
    plan = Plan(variant, gate.target, kind, dtype, last, fixed, shape.packing(variant))
    stage(f"Exporting and verifying {variant.label}")
    content, report = Job(plan, gate).build_and_verify()
    if report.passed:
        if test_data is not None:
            write_test_data(Path(test_data), plan)
            report.written.append(os.fspath(test_data))
        with replacing_model(path):
            write_whole(path, content)
        report.written.append(os.fspath(options.output))
    return report
