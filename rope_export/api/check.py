"""`check`: gate the ONNX files that something else wrote."""

from rope_export.jobs.several_checks import check_all
from rope_export.request.options import CheckOptions, taking
from rope_export.verdict.results import Report


@taking(CheckOptions)
def check(options: CheckOptions) -> Report:
    """Apply a target's rules to ONNX files, run them, and compare them with a model.

    Args:
        file: An ONNX file, a folder or a Hugging Face id, or a list of them. Among several files, one that
            cannot be checked fails with `refused`.
        against: A spec file, a config, a model's folder or id, `file.py:function`, or a torch module.
            Without it, a folder is compared with its own config, and a file with nothing.
        **options: The command's other options, as keywords. `target` may be a list too.

    Returns:
        One report on every file and target.

    Raises:
        RequestError: The request is bad, or none of the files can be checked.
    """
    return check_all(options)
