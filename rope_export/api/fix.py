"""`fix`: repair an ONNX file, and write it only if the repair is proven."""

from pathlib import Path

from rope_export.jobs.repair import RepairJob
from rope_export.onnx_files.output_kinds import written_by
from rope_export.request.gate import Gate
from rope_export.request.options import FixOptions, taking
from rope_export.request.sizes import FixedSizes
from rope_export.system.files import scratch_beside
from rope_export.system.protection import writing
from rope_export.verdict.results import Report


@taking(FixOptions)
def fix(options: FixOptions) -> Report:
    """Mend a file's RoPE and attention, rewrite it for a target, and write the result if it passes `check`.

    Args:
        file: The ONNX file to repair. It is never changed.
        output: The ONNX file to write.
        **options: The command's other options, as keywords. Only `against` can mend a wrong RoPE.

    Returns:
        The report on the result. If it fails, nothing was written.

    Raises:
        RequestError: The request is bad, or the file or the model cannot be read.
    """
    gate = Gate.of(options)
    sizes = FixedSizes.of(options)
    output = Path(options.output)
    with writing([(output, written_by("fix"))], options.force), scratch_beside(output) as scratch:
        report, draft = RepairJob.load(options, gate, sizes, scratch).repair_and_verify()
        if report.passed and draft:
            report.written += draft.publish(output)
    return report.after_running("fix")
