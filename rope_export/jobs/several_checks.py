"""The steps of `check` for all that it is given: files, folders and Hugging Face ids."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from rope_export.core.errors import RequestError
from rope_export.folders.model_folder import ModelFolder, is_folder_or_id
from rope_export.jobs.file_check import FileCheck
from rope_export.jobs.own_config import open_folder
from rope_export.onnx_files.example_inputs import read_examples
from rope_export.request.gate import Gate
from rope_export.request.options import FILE_TARGET, FOLDER_TARGET, CheckOptions, several
from rope_export.request.sizes import asked_sizes
from rope_export.system.stages import stage
from rope_export.verdict.decision import verdict_on_folder
from rope_export.verdict.results import Report, combined
from rope_export.verification.whole_file import Scope

ORT_FILE = "{} is in onnxruntime's .ort format, and was not checked."


@dataclass(frozen=True)
class _Named:
    """One argument, with a check for each of its files."""

    checks: Sequence[FileCheck]
    folder: ModelFolder | None = None


def check_all(options: CheckOptions) -> Report:
    """Run every check, and join the reports. A file that is refused does not stop the others.

    Raises:
        RequestError: The options are bad, a folder cannot be listed, or every file was refused.
    """
    names = list(dict.fromkeys(map(os.fspath, several(options.file))))
    if not names:
        raise RequestError("There is no file to check.", "Name one at least.")
    arguments = [_planned(name, options) for name in names]
    first = arguments[0].checks[0]
    if len(arguments) == 1 and first.folder is None and len(first.gates) == 1:
        return first.run()

    refusals: list[RequestError] = []
    report = combined([_checked(argument, refusals) for argument in arguments])
    if len(refusals) == len(report.files):
        causes = dict.fromkeys(refusal.cause for refusal in refusals)
        raise RequestError(" ".join(causes), refusals[0].remedy)
    return report


def _planned(name: str, options: CheckOptions) -> _Named:
    is_folder = is_folder_or_id(name)
    targets = several(options.target) or [FOLDER_TARGET if is_folder else FILE_TARGET]
    all_gates = [Gate.of(options, target) for target in targets]
    gates = list({gate.target.name: gate for gate in all_gates}.values())
    examples = read_examples(options.inputs)
    if examples and options.rope_only:
        raise RequestError("--rope-only runs nothing on --inputs.", "Give one of them.")
    scope = Scope(gates[0].max_position, asked_sizes(options), examples, options.min_snr)
    if not is_folder:
        return _Named([FileCheck(options, name, gates, scope)])

    stage(f"Listing {name}")
    folder = open_folder(name, options)
    return _Named([FileCheck(options, path, gates, scope, folder) for path in folder.onnx_files], folder)


def _checked(argument: _Named, refusals: list[RequestError]) -> Report:
    """Return the report on one argument, and add to `refusals` each check that was refused."""
    reports = []
    for check in argument.checks:
        for gate, result in zip(check.gates, check.run_each(), strict=True):
            reports.append(check.labelled(result, gate))
            if isinstance(result, RequestError):
                refusals.append(result)
    folder = argument.folder
    if folder is None:
        return combined(reports)
    report = verdict_on_folder(folder.name, reports)
    report.notes += [ORT_FILE.format(folder.label(file)) for file in folder.ort_files]
    return report
