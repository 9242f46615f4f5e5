"""`fix`: repair an ONNX file or a folder, and write it only if the repair is proven."""

from pathlib import Path

from rope_export.core.errors import RequestError
from rope_export.folders.genai_config import GenaiConfig
from rope_export.folders.model_folder import is_folder_or_id
from rope_export.folders.publishing import publish_model
from rope_export.jobs.folder_repair import FolderRepair
from rope_export.jobs.repair import RepairJob
from rope_export.onnx_files.output_kinds import written_by
from rope_export.request.gate import Gate
from rope_export.request.options import FixOptions, taking
from rope_export.request.sizes import FixedSizes
from rope_export.system.files import scratch_beside
from rope_export.system.output_folder import names_folder, writing_folder
from rope_export.system.protection import writing
from rope_export.verdict.results import Report


@taking(FixOptions)
def fix(options: FixOptions) -> Report:
    """Mend a file's RoPE and attention, rewrite it for a target, and write the result if it passes `check`.

    Args:
        file: The ONNX file, folder or Hugging Face id to repair. It is never changed.
        output: The ONNX file to write, or for a folder or id the folder.
        **options: The command's other options, as keywords. A lone file's wrong RoPE needs `against`.

    Returns:
        The report on the result. If it fails, nothing was written.

    Raises:
        RequestError: The request is bad, or the file or the model cannot be read.
    """
    report = _fix_folder(options) if is_folder_or_id(options.file) else _fix_file(options)
    return report.after_running("fix")


def _fix_folder(options: FixOptions) -> Report:
    output = Path(options.output)
    if output.suffix == ".onnx" and not names_folder(options.output):
        raise RequestError(
            f"A folder is written as a folder, and {output} names a file.",
            "Name a folder with -o, or repair one of the .onnx files.",
        )
    with writing_folder(output, "fix", options.force) as folder:
        report = FolderRepair(options, folder).repair_and_verify()
        if report.passed:
            report.written += publish_model(folder)
    return report


def _fix_file(options: FixOptions) -> Report:
    gate = Gate.of(options)
    sizes = FixedSizes.of(options)
    output = Path(options.output)
    if names_folder(options.output):
        raise RequestError(
            f"One file is written as a file, and {options.output} names a folder.",
            "Name a file with -o, or repair the model's whole folder.",
        )
    genai = GenaiConfig.of_decoder(Path(options.file))
    if genai and genai.long_table_start:
        raise RequestError(
            f"{options.file}: Its tables are joined, and genai_config.json must change with them.",
            "Repair the whole folder.",
        )
    with writing([(output, written_by("fix"))], options.force), scratch_beside(output) as scratch:
        report, draft = RepairJob.load(options, gate, sizes, scratch).repair_and_verify()
        if report.passed and draft:
            report.written += draft.publish(output)
    return report
