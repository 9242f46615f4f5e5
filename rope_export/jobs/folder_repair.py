"""The steps of `fix` for a folder: repair each ONNX file, copy the rest, and update the settings."""

import copy
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from rope_export.core.errors import OutputIsInputError, RequestError
from rope_export.folders.companions import (
    GENERATION_CONFIG,
    JS_CONFIG,
    JS_DATA_COUNTS,
    TOKENIZER_CONFIG,
    copy_file,
    js_data_name,
    with_js_settings,
    write_json,
)
from rope_export.folders.genai_config import GenaiConfig
from rope_export.folders.genai_interface import require_described
from rope_export.folders.model_folder import CONFIG, ModelFolder
from rope_export.jobs.extending import ContextChange, context_change, rope_change
from rope_export.jobs.own_config import NAME_THE_MODEL, NO_CONFIG, open_folder, with_own_config
from rope_export.jobs.repair import RepairJob
from rope_export.onnx_files.external_data import data_files, external_tensors
from rope_export.onnx_files.reading import read_model
from rope_export.request.gate import Gate
from rope_export.request.options import FOLDER_TARGET, FixOptions
from rope_export.request.sizes import FixedSizes
from rope_export.rewrite.pipeline import without_fusions
from rope_export.rewrite.rotations.joined_tables import with_table_chosen
from rope_export.sources.config_file import json_object
from rope_export.sources.hub import located
from rope_export.sources.resolve import config_document
from rope_export.sources.text_file import read_text
from rope_export.system.files import sha256_of
from rope_export.system.output_folder import OutputFolder
from rope_export.system.protection import ANOTHER_PATH
from rope_export.system.stages import stage
from rope_export.verdict.decision import verdict_on_folder
from rope_export.verdict.results import Report, relabelled

ORT_FILE = "{} was left out, since an .ort file cannot be repaired. Convert the new .onnx file again."
# These settings hold the most tokens that a text may have.
LENGTH_LIMITS = {TOKENIZER_CONFIG: "model_max_length", GENERATION_CONFIG: "max_length"}


class FolderRepair:
    """Fills the draft of a folder with the repaired files and all that goes with them."""

    def __init__(self, options: FixOptions, output: OutputFolder) -> None:
        """List the folder. Raises RequestError if it cannot be read, or does not suit the options."""
        self._options = options
        self._output = output
        self._sizes = FixedSizes.of(options)
        self._gate = Gate.of(options, options.target or FOLDER_TARGET)
        if options.target is None:
            # The folder may be for a provider that lacks the fused operators.
            self._gate = replace(self._gate, target=without_fusions(self._gate.target))
        self._folder: ModelFolder = open_folder(os.fspath(options.file), options, fetches_all=True)
        if output.destination.resolve().is_relative_to(self._folder.root.resolve()):
            raise OutputIsInputError(
                f"{output.destination} is the input folder, or lies in it.", ANOTHER_PATH
            )
        self._new_config = _config_named_by(options)
        # The settings that differ from the input's, by their paths there.
        self._settings: dict[Path, dict[str, Any]] = {}
        # The input's files that a repaired file has taken the place of, and those that are still needed.
        self._replaced = set[Path]()
        self._needed = set[Path]()

    def repair_and_verify(self) -> Report:
        """Return the report on every file. The draft is whole only if that passes."""
        folder = self._folder
        report = verdict_on_folder(folder.name, [self._repair(path) for path in folder.onnx_files])
        if report.passed:
            self._copy_the_rest()
            report.notes += [ORT_FILE.format(folder.label(file)) for file in folder.ort_files]
        return report

    def _repair(self, path: Path) -> Report:
        folder = self._folder
        label = folder.label(path)
        options = with_own_config(self._options, folder, path, fetches_weights=True)
        options = replace(options, file=path, output=path.name)
        scratch = Path(tempfile.mkdtemp(dir=self._output.scratch))
        job = RepairJob.load(options, self._gate, self._sizes, scratch, in_folder=True)
        job.label = label
        if job.against.has_rope and options.against is None:
            raise RequestError(f"{label}: {NO_CONFIG}", NAME_THE_MODEL)

        data = data_files(external_tensors(read_model(path)))
        if job.against.has_rope:
            self._replaced |= {path, *data}
            job.data_name = (
                f"{path.name}.data" if path.with_name(f"{path.name}.data") in data else js_data_name(path)
            )
            report = self._repair_with_rope(job, path)
        else:
            self._needed |= data
            report = job.verify_unchanged()

        result = self._place(path) if job.against.has_rope else path
        digest = sha256_of(result) if report.passed else ""
        report.add_file(job.subject, digest, job.original.kind, job.against.has_rope)
        return relabelled(report, label, label, job.gate.target.name)

    def _repair_with_rope(self, job: RepairJob, path: Path) -> Report:
        """Repair a file into the draft, and note how the folder's settings must change."""
        genai = GenaiConfig.of_decoder(path, self._folder.root)
        own_config = self._folder.config_for(path)
        if genai:
            require_described(genai, job.original.signature)
        if self._new_config:
            _require_same_vocabulary(job)
        change = _plan_context(job, genai, own_config, has_new_config=self._new_config is not None)

        report, draft = job.repair_and_verify()
        if not report.passed or draft is None:
            return report
        draft.move_to(self._place(path))
        if report.changed and (rope := rope_change(job, own_config)):
            report.changed.append(rope)
        if change and change.before != change.after:
            report.changed.append(str(change))

        if genai and job.context_length:
            self._settings[genai.path] = genai.updated(job.context_length, job.long_table_start)
        self._update_config(path, change, has_data=draft.data is not None)
        if change:
            self._lift_limits(path, change)
        return report

    def _config_path(self, file: Path) -> Path:
        """Return where the input has the file's config.json, or would have it."""
        own = self._folder.config_for(file)
        return own if own and own.is_relative_to(self._folder.root) else self._folder.root / CONFIG

    def _update_config(self, file: Path, change: ContextChange | None, has_data: bool) -> None:
        path = self._config_path(file)
        own = self._folder.config_for(file)
        former = json_object(read_text(own)) if own else {}
        if path in self._settings:
            config = self._settings[path]
        else:
            config = copy.deepcopy(self._new_config or former)
            if JS_CONFIG in former:
                config[JS_CONFIG] = former[JS_CONFIG]

        if change and change.is_stretched:
            config.get("text_config", config)["max_position_embeddings"] = change.after
        js_settings = config.get(JS_CONFIG)
        counts = js_settings.get(JS_DATA_COUNTS) if isinstance(js_settings, dict) else None
        if counts:
            if not isinstance(counts, dict):
                counts = {other.name: counts for other in self._folder.onnx_files}
            config = with_js_settings(config, **{JS_DATA_COUNTS: counts | {file.name: int(has_data)}})
        # A config that is in the folder and stays the same is copied byte for byte.
        is_in_folder = path == own
        if config != former or not is_in_folder:
            self._settings[path] = config

    def _lift_limits(self, file: Path, change: ContextChange) -> None:
        """Move each limit that was the old context, since it would cut a longer text short."""
        if change.before in (None, change.after):
            return
        for folder in {file.parent, self._config_path(file).parent}:
            for name, key in LENGTH_LIMITS.items():
                path = folder / name
                settings = json_object(read_text(path)) if path.exists() else {}
                if settings.get(key) == change.before:
                    self._settings[path] = settings | {key: change.after}

    def _copy_the_rest(self) -> None:
        stage("Copying the other files")
        left_out = (self._replaced - self._needed) | {*self._folder.ort_files, *self._settings}
        for path in (set(self._folder.files) | self._needed) - left_out:
            if self._place(path).exists():
                raise RequestError(f"{path} has the name that a repaired file's data needs.", "Move it away.")
            copy_file(path, self._place(path))
        for path, document in self._settings.items():
            write_json(self._place(path), document)

    def _place(self, path: Path) -> Path:
        return self._output.place(path.relative_to(self._folder.root))


def _plan_context(
    job: RepairJob, genai: GenaiConfig | None, own_config: Path | None, has_new_config: bool
) -> ContextChange | None:
    """Tell the job how far its result must reach and how genai reads its tables. Return what that changes."""
    if genai and genai.long_table_start:
        job.original = with_table_chosen(job.original, genai.long_table_start)
        thresholds = (variant.rope.schedule.threshold for variant in job.against.variants)
        job.long_table_start = next(filter(None, thresholds), genai.long_table_start)
    change = context_change(job, genai, own_config, has_new_config)
    if change:
        job.reach(change.after)
    if genai:
        job.context_length = change.after if change else genai.context_length
    return change


def _require_same_vocabulary(job: RepairJob) -> None:
    """Refuse another model's config for a decoder. Its RoPE might fit, and the new folder would get it."""
    variants = job.against.variants
    upstream = variants[0].upstream if variants else None
    vocab_size = getattr(upstream.config, "vocab_size", None) if upstream else None
    signature = job.original.signature
    widths = [info.shape[-1] for info in signature.outputs if info.name == "logits" and info.shape]
    if signature.cache and vocab_size and widths and widths[0] not in (None, vocab_size):
        raise RequestError(
            f"{job.label} gives {widths[0]:,} logits, and --against has a vocab_size of {vocab_size:,}.",
            "Name the config of the same model.",
        )


def _config_named_by(options: FixOptions) -> dict[str, Any] | None:
    """Return the config of --against, which the new folder gets. Raises RequestError if it has none."""
    if options.against is None:
        return None
    document = config_document(located(options.against, options.revision, options.subfolder))
    if document is None:
        raise RequestError(
            "A folder must say what its RoPE is, and --against names no config.json to put into it.",
            "Name a config.json, its folder or its id. Or repair one .onnx file.",
        )
    return document
