"""`backbone`: make a whole model's RoPE exportable, export the model, and verify it."""

from pathlib import Path

from rope_export.folders.publishing import publish_model
from rope_export.jobs.backbone_request import BackboneRequest
from rope_export.onnx_files.output_kinds import written_by
from rope_export.onnx_files.writing import Draft
from rope_export.request.options import BackboneOptions, taking
from rope_export.system.files import scratch_beside, scratch_folder
from rope_export.system.output_folder import OutputFolder, names_folder, writing_folder
from rope_export.system.protection import writing
from rope_export.verdict.results import Report


@taking(BackboneOptions)
def backbone(options: BackboneOptions) -> Report:
    """Export a patched copy of a model, and write it if it agrees with the model.

    Args:
        model: A transformers, timm or diffusers folder or id, `file.py:function`, a torch module, or a
            module with its inputs. It is left as it is.
        output: The ONNX file to write, or a folder if it is one or ends in a slash. Without it, the model
            is only verified.
        **options: The command's other options, as keywords.

    Returns:
        The report. If it fails, nothing was written.

    Raises:
        RequestError: The request is bad, or the model cannot be loaded.
    """
    request = BackboneRequest.of(options)
    output = request.output
    if output and names_folder(options.output or ""):
        with writing_folder(output, "backbone", options.force) as folder:
            report = _fill_folder(request, folder)
            if report.passed:
                report.written += publish_model(folder)
        return report.after_running("backbone", "fix")

    with (
        writing([(output, written_by("backbone"))], options.force),
        scratch_beside(output) if output else scratch_folder() as scratch,
    ):
        report, draft = _export_and_verify(request, scratch)
        if report.passed and draft and output:
            report.written += draft.publish(output)
    return report.after_running("backbone", "fix")


def _fill_folder(request: BackboneRequest, folder: OutputFolder) -> Report:
    # This imports torch, which a bad request should not have to wait for.
    from rope_export.jobs.folder_export import FolderExport

    return FolderExport(request, folder).export_and_verify()


def _export_and_verify(request: BackboneRequest, scratch: Path) -> tuple[Report, Draft | None]:
    """Do the work in a frame of its own, so that its files are unmapped before the draft is moved."""
    # This imports torch, which a bad request should not have to wait for.
    from rope_export.jobs.backbone_export import BackboneJob

    report, export = BackboneJob(request, scratch).export_and_verify()
    return report, export.draft if export else None
