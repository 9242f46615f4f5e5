"""The steps of `check` for one file."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from rope_export.core.errors import OutputIsInputError, RequestError, as_request_error
from rope_export.core.sizes import Size
from rope_export.folders.genai_config import GenaiConfig
from rope_export.folders.genai_interface import require_described
from rope_export.folders.model_folder import ModelFolder
from rope_export.folders.remote_data import fetch_data, fetch_tables
from rope_export.jobs.genai_limits import JOINED_NOTE, as_its_provider_runs, within_context
from rope_export.jobs.own_config import with_own_config, without_config
from rope_export.jobs.verifying import verify_file
from rope_export.onnx_files.interface.signature import Signature
from rope_export.onnx_files.metadata import has_random_weights
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.onnx_files.paged_attention import PAGED_NOTE, unpaged
from rope_export.onnx_files.reading import open_file, open_without_weights
from rope_export.request.against import load_against
from rope_export.request.gate import Gate
from rope_export.request.options import CheckOptions
from rope_export.request.picture import picture_examples, read_picture
from rope_export.request.sizes import asked_images, require_runnable, require_sizes_suit
from rope_export.rules.validity import Checker
from rope_export.runtimes.providers import Devices
from rope_export.sources.hub import located
from rope_export.system.files import scratch_folder, sha256_of
from rope_export.system.stages import stage
from rope_export.verdict import codes
from rope_export.verdict.findings import finding
from rope_export.verdict.observations import Observations
from rope_export.verdict.results import CheckedFile, Report, Subject, relabelled
from rope_export.verification.against import Against
from rope_export.verification.inspection import apply_rules, file_subject
from rope_export.verification.whole_file import Scope, WholeFile

RANDOM_WEIGHTS = "The file's metadata says that its weights are random, so it is not a trained model."


@dataclass(frozen=True)
class FileCheck:
    """One file, and the targets that it is held to."""

    options: CheckOptions
    path: str | Path
    gates: Sequence[Gate]
    scope: Scope
    # The folder that it was found in, if the user did not name the file itself.
    folder: ModelFolder | None = None

    @property
    def name(self) -> str:
        return self.folder.label(Path(self.path)) if self.folder else os.fspath(self.path)

    def run(self) -> Report:
        """Check the file for its only target.

        Raises:
            RequestError: The file cannot be read, or does not suit the options.
        """
        [gate] = self.gates
        with scratch_folder() as scratch:
            return _Examination(self, scratch).report_for(gate)

    def run_each(self) -> list[Report | RequestError]:
        """Return, for each target, its report or why the file was refused."""
        with scratch_folder() as scratch:
            return _Examination(self, scratch).attempt_each()

    def labelled(self, result: Report | RequestError, gate: Gate) -> Report:
        """Return the result for one target as a part of a report on several files or targets."""
        target = gate.target.name
        label = f"{self.name} for {target}" if len(self.gates) > 1 else self.name
        if isinstance(result, Report):
            return relabelled(result, self.name, label, target)

        found = replace(finding(codes.REFUSED, result.cause, remedy=result.remedy), subject=label)
        file = CheckedFile(self.name, target, sha256="", passed=False, checked=[], refused=str(result))
        return Report(findings=[found], files=[file])


@dataclass(frozen=True)
class _Loaded:
    """A file and its model, ready to be examined."""

    stored: OnnxFile
    # The file as it is read and run, with the feeder that suits the model.
    file: OnnxFile
    against: Against
    scope: Scope
    subject: Subject
    checker: Checker
    # What the report says of how the file was taken.
    remarks: Observations


class _Examination:
    """Gives a file's report for each target. What no target changes is done once, when it is first needed."""

    def __init__(self, check: FileCheck, scratch: Path) -> None:
        self._check = check
        self._scratch = scratch
        self._rope_only = check.options.rope_only
        # Every target has the same first provider.
        self._first_gate = check.gates[0]

    def attempt_each(self) -> list[Report | RequestError]:
        results: list[Report | RequestError] = []
        for gate in self._check.gates:
            try:
                results.append(self.report_for(gate))
            except OutputIsInputError:
                raise
            except Exception as error:
                # Whatever it is, this check fails, and the others still get their verdicts.
                refusal = as_request_error(error)
                # A new error has no traceback, which would keep the file in memory.
                results.append(RequestError(refusal.cause, refusal.remedy))
        return results

    def report_for(self, gate: Gate) -> Report:
        loaded = self._loaded
        observed = Observations()
        observed.extend(loaded.remarks)
        stage(f"Applying the rules of {gate.target.name}")
        observed.extend(apply_rules(loaded.stored, gate.target, loaded.subject, loaded.checker))

        whole = self._whole.on_devices(self._devices(gate))
        observed.extend(whole.describe_ropes())
        report = verify_file("check", gate, whole, observed)
        subject = replace(loaded.subject, target=gate.target.name)
        report.add_file(subject, self._sha256, loaded.file.kind, loaded.against.has_rope)
        return report

    @cached_property
    def _loaded(self) -> _Loaded:
        check = self._check
        gate = self._first_gate
        stage(f"Reading {check.name}")
        stored = self._open()
        subject = file_subject(check.name, stored.model, gate.provider.name, gate.target)
        remarks = Observations()
        if has_random_weights(stored.model):
            remarks.notes.append(RANDOM_WEIGHTS)

        # Nothing of a paged file can be run whole, so it may as well be read with other inputs.
        file = stored.with_model(unpaged(stored.model)) if self._rope_only else stored
        if file.model is not stored.model:
            remarks.notes.append(PAGED_NOTE)
        path = Path(check.path)
        options = with_own_config(check.options, check.folder, path, fetches_weights=not self._rope_only)
        scope = check.scope
        against, file = load_against(
            options, file, list(scope.sizes), scope.examples, self._rope_only, in_folder=bool(check.folder)
        )
        if against.has_rope:
            scope = replace(scope, sizes=[*scope.sizes, *asked_images(options, file.signature)])
        if against.has_rope and (picture := read_picture(options)):
            source = located(options.against, options.revision, options.subfolder)
            scope = replace(
                scope, examples=picture_examples(picture, options, source, against, file.signature)
            )
        self._require_suitable(file.signature, against, list(scope.sizes))
        if options.against is None and against.has_rope:
            remarks.extend(without_config(path, in_folder=bool(check.folder)))

        genai = GenaiConfig.of_decoder(path, check.folder.root if check.folder else None)
        if against.has_rope and genai:
            if check.folder:
                require_described(genai, stored.signature)
            file, scope = within_context(file, scope, against, genai.context_length)
            if genai.long_table_start:
                scratch = None if self._rope_only else self._scratch
                file = as_its_provider_runs(file, genai.long_table_start, scratch)
                remarks.notes.append(JOINED_NOTE.format(genai.long_table_start))
        assert stored.content is not None
        return _Loaded(stored, file, against, scope, subject, Checker(stored.content, stored.model), remarks)

    def _open(self) -> OnnxFile:
        """Open the file. Of an id, this downloads as much of the external data as the evidence needs."""
        path = Path(self._check.path)
        folder = self._check.folder
        if not self._rope_only:
            if folder and folder.repository:
                fetch_data(folder, path)
            return open_file(path, self._scratch)
        file = open_without_weights(path)
        if folder and folder.repository:
            fetch_tables(folder, path, file)
        return file

    @cached_property
    def _whole(self) -> WholeFile:
        loaded = self._loaded
        devices = self._devices(self._first_gate)
        return WholeFile(loaded.file, loaded.against, loaded.subject, loaded.scope, devices)

    @cached_property
    def _sha256(self) -> str:
        return sha256_of(Path(self._check.path))

    def _devices(self, gate: Gate) -> Devices | None:
        return None if self._rope_only else gate.devices_for(self._loaded.file.model, self._scratch)

    def _require_suitable(self, signature: Signature, against: Against, sizes: list[Size]) -> None:
        """Refuse a provider or sizes that the file cannot take."""
        if not against.has_rope:
            return
        if not self._rope_only:
            require_runnable(signature, self._first_gate.provider)
        if against.backbone:
            require_sizes_suit(sizes, against.backbone.inputs.grid, signature)
        # Where a file's tables are constants, a grid only says which one they are for.
        elif signature.two_dimensional or not any(
            variant.rope.two_dimensional for variant in against.variants
        ):
            require_sizes_suit(sizes, signature.two_dimensional, signature)
