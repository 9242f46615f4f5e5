"""`export`: write one graph, once those very bytes have passed verification."""

import os
from pathlib import Path

from rope_export.graphs.plan import Plan
from rope_export.jobs.rope_graph import plan_export
from rope_export.onnx_files.output_kinds import written_by
from rope_export.onnx_files.writing import replacing_model
from rope_export.request.options import ExportOptions, taking
from rope_export.system.files import write_whole
from rope_export.system.protection import writing
from rope_export.system.stages import stage
from rope_export.verdict.results import Report
from rope_export.verification.rope_graphs.device_data import require_test_data_folder, write_test_data


@taking(ExportOptions)
def export(options: ExportOptions) -> Report:
    """Build a graph of one RoPE, and write it if it passes verification.

    Args:
        source: A built-in's name, a spec file, a config.json or its folder, or a Hugging Face id.
        output: The ONNX file to write.
        **options: The command's other options, as keywords.

    Returns:
        The report. If it fails, nothing was written, and an older file stays.

    Raises:
        RequestError: The request is bad, or the target cannot express this RoPE.
    """
    with writing([(Path(options.output), written_by("export"))], options.force):
        if options.test_data is not None:
            require_test_data_folder(Path(options.test_data), Path(options.output), options.force)
        job = plan_export(options)
    stage(f"Exporting and verifying {job.plan.variant.label}")
    content, report = job.build_and_verify()
    if report.passed:
        report.written += _publish(content, job.plan, options)
    return report


def _publish(content: bytes, plan: Plan, options: ExportOptions) -> list[str]:
    """Write the test data and the graph, and return their paths."""
    written = []
    if options.test_data is not None:
        write_test_data(Path(options.test_data), plan)
        written.append(os.fspath(options.test_data))
    with replacing_model(Path(options.output)):
        write_whole(Path(options.output), content)
    return [*written, os.fspath(options.output)]
