"""The steps of `backbone` for a folder: export each piece of a model, and put its settings beside them."""

import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rope_export.backbones.image_prompts import require_separable
from rope_export.backbones.loading.resolve import load_backbone
from rope_export.backbones.loading.transformers_models import HALVES, head_classes, is_generative
from rope_export.core.errors import RequestError, UnsupportedError
from rope_export.core.position_range import MIN_SEQUENCE_POSITIONS
from rope_export.folders.companions import (
    GENERATION_CONFIG,
    JS_DATA_COUNTS,
    companions_of,
    copy_file,
    js_data_name,
    with_js_settings,
    write_json,
)
from rope_export.folders.genai_config import GENAI_CONFIG
from rope_export.folders.genai_settings import genai_settings
from rope_export.folders.model_folder import CONFIG, ONNX_FOLDER
from rope_export.jobs.backbone_export import BackboneJob, Export
from rope_export.jobs.backbone_request import BackboneRequest, Piece
from rope_export.onnx_files.interface.file_kinds import FileKind
from rope_export.rewrite.fusion.genai_inputs import GROWING_CACHE, shares_cache
from rope_export.sources.config_file import auto_config, json_object
from rope_export.sources.file_parts import part_in
from rope_export.sources.hub import located
from rope_export.sources.resolve import config_document, config_path, is_transformers_config
from rope_export.sources.text_file import read_text
from rope_export.system.files import sha256_of
from rope_export.system.output_folder import OutputFolder
from rope_export.verdict.results import Report, combined, relabelled

# transformers.js's name for each pair of --dtype and --quantize. Any but fp32 ends the files' names too.
JS_TYPES = {
    ("fp16", None): "fp16",
    ("fp32", "int4"): "q4",
    ("fp16", "int4"): "q4f16",
    ("fp32", "int8"): "int8",
    ("fp16", "int8"): "int8",
}
NO_TOKENIZER = "The model has no tokenizer or preprocessor beside its config, so the folder has none."
NO_TOWER = "The folder is for text alone, and has no vision tower."


@dataclass(frozen=True)
class _Planned:
    """One file of the folder."""

    stem: str
    piece: Piece
    has_cache: bool = False
    part: str | None = None


class FolderExport:
    """Fills the draft of a folder with a model's graphs and all that goes with them."""

    def __init__(self, request: BackboneRequest, output: OutputFolder) -> None:
        """Read the model's config. Raises RequestError if it has none."""
        options = request.options
        self._request = request
        self._output = output
        source = located(options.model, options.revision, options.subfolder)
        document = config_document(source)
        if document is None or not isinstance(source, str | os.PathLike):
            raise RequestError(
                "A folder is made from a model's own folder or id, which has its config.json.",
                "Save the model with save_pretrained, or name a file with -o.",
            )
        self._source = os.fspath(source)
        self._document = document
        # timm's and diffusers' models have none.
        self._config: Any = auto_config(document) if is_transformers_config(document) else None
        self._companions = companions_of(self._source, config_path(self._source))
        self._is_for_genai = request.gate.target.group_query
        self._js_type = JS_TYPES.get((request.dtype.name, options.quantize), "fp32")
        self._notes: list[str] = []
        # For each file, the number of its data files.
        self._data_counts: dict[str, int] = {}

    def export_and_verify(self) -> Report:
        """Return the report on the files up to the first that fails. The draft is whole if none does."""
        files = self._planned_files()
        if len(files) > 1 and (self._request.sizes.is_fixed or self._request.options.inputs):
            raise UnsupportedError(
                "The model takes several files, and fixed sizes or inputs are those of one.",
                "Write each with --part and -o FILE.",
            )

        reports = []
        for file in files:
            reports.append(self._export(file, is_alone=len(files) == 1))
            if not reports[-1].passed:
                break
        report = combined(reports)
        if report.passed:
            self._write_settings(report)
        return report

    def _planned_files(self) -> list[_Planned]:
        """Return the model's files under the names that optimum and transformers.js look for."""
        options = self._request.options
        config = self._config
        if config is None:
            return [_Planned("model", Piece(), options.cache, options.part)]
        if config.is_encoder_decoder:
            encoder = _Planned("encoder_model", Piece(FileKind.ENCODER))
            decoder = _Planned("decoder_model_merged", Piece(FileKind.DECODER), has_cache=True)
            halves = {FileKind.ENCODER: [encoder], FileKind.DECODER: [decoder], None: [encoder, decoder]}
            return halves[HALVES.get(options.part or "")]

        text_part = part_in(FileKind.DECODER, config, self._document).name
        is_text = options.part in (None, "text", text_part)
        if not is_text or not (options.cache or is_generative(config)):
            keeps_head = is_text and bool(head_classes(config))
            return [_Planned("model", Piece(keeps_head=keeps_head), options.cache, options.part)]
        part = options.part or text_part
        has_tower = getattr(config, "vision_config", None) is not None
        if has_tower and self._is_for_genai:
            self._notes.append(f"{NO_TOWER} genai takes none of the form that is exported here.")
        if self._is_for_genai or not has_tower:
            return [_Planned("model", Piece(), has_cache=True, part=part)]
        files = [
            _Planned("decoder_model_merged", Piece(takes_embeddings=True), has_cache=True, part=part),
            _Planned("embed_tokens", Piece(FileKind.EMBEDDINGS)),
        ]
        return files + self._planned_tower(part)

    def _planned_tower(self, text_part: str | None) -> list[_Planned]:
        """Return the tower's file if the three files make the model. If not, --part text does without."""
        decoder = load_backbone(self._source, text_part, {"logits": None})
        try:
            require_separable(decoder, load_backbone(self._source, kind=FileKind.VISION_TOWER))
        except UnsupportedError as error:
            if self._request.options.part is None:
                raise
            self._notes.append(f"{NO_TOWER} {error.cause}")
            return []
        return [_Planned("vision_encoder", Piece(FileKind.VISION_TOWER))]

    def _export(self, planned: _Planned, is_alone: bool) -> Report:
        """Export one file into the draft, if it passes."""
        suffix = "" if self._js_type == "fp32" else f"_{self._js_type}"
        name = Path("model.onnx") if self._is_for_genai else Path(ONNX_FOLDER, f"{planned.stem}{suffix}.onnx")
        label = str(self._output.destination / name)
        piece = replace(planned.piece, label=label, data_name=js_data_name(name))
        options = replace(self._request.options, output=name, part=planned.part, cache=planned.has_cache)
        request = replace(BackboneRequest.of(options), piece=piece)

        job = BackboneJob(request, Path(tempfile.mkdtemp(dir=self._output.scratch)))
        report, export = job.export_and_verify()
        digest = sha256_of(export.draft.path) if export else ""
        report.add_file(job.subject, digest, export.file.kind if export else "", job.model.has_rope)
        if report.passed and export:
            if self._is_for_genai:
                self._write_genai_config(name, export, job.model.context)
            self._data_counts[name.name] = int(export.draft.data is not None)
            export.draft.move_to(self._output.place(name))
        return report if is_alone else relabelled(report, label, label, job.subject.target)

    def _write_genai_config(self, name: Path, export: Export, context: int | None) -> None:
        signature = export.file.signature
        counts = [context, signature.last_position and signature.last_position + 1]
        asked = self._request.gate.max_position
        context_length = (
            min(filter(None, counts), default=MIN_SEQUENCE_POSITIONS) if asked is None else asked + 1
        )
        texts = (read_text(file) for file in self._companions if file.name == GENERATION_CONFIG)
        generation = json_object(next(texts, "{}"))
        text_config = self._config.get_text_config()
        settings = genai_settings(
            name.name, signature, shares_cache(export.file), text_config, generation, context_length
        )
        write_json(self._output.place(GENAI_CONFIG), settings)

    def _write_settings(self, report: Report) -> None:
        config = self._document
        if self._config is not None and not self._is_for_genai:
            config = with_js_settings(config, dtype=self._js_type, **{JS_DATA_COUNTS: self._data_counts})
        write_json(self._output.place(CONFIG), config)
        for file in self._companions:
            copy_file(file, self._output.place(file.name))

        # The setting that this note asks for has been made.
        report.notes = [note for note in report.notes if note != GROWING_CACHE] + self._notes
        if self._config is not None and not any(
            "tokenizer" in file.name or "processor" in file.name for file in self._companions
        ):
            report.notes.append(NO_TOKENIZER)
