"""Loads what --against names: a model with weights, or only a description of its RoPE."""

import math
import os
from dataclasses import replace
from typing import TYPE_CHECKING

import onnx_ir as ir

from rope_export.core.errors import RequestError, UnsupportedError, brief
from rope_export.core.images import ImageEnds
from rope_export.core.sizes import Size
from rope_export.onnx_files.example_inputs import Examples
from rope_export.onnx_files.interface.cache_roles import is_cache_name
from rope_export.onnx_files.interface.feeding import Feeder
from rope_export.onnx_files.interface.file_kinds import FileKind
from rope_export.onnx_files.interface.signature import Role
from rope_export.onnx_files.metadata import recorded_image_ends
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.request.options import AgainstOptions
from rope_export.sources.checkpoint import has_weights, is_function
from rope_export.sources.file_parts import FilePart, part_of
from rope_export.sources.hub import located
from rope_export.sources.preprocessing import asked_normalization, own_normalization
from rope_export.sources.resolve import config_document, load, select
from rope_export.sources.variant import Variant
from rope_export.system.stages import stage
from rope_export.verification.against import Against
from rope_export.verification.part_matching import matched

if TYPE_CHECKING:
    from rope_export.backbones.loading.resolve import Model
    from rope_export.backbones.reference.backbone import Backbone

ONLY_LOADED = "a part with no RoPE was only loaded"
NORMALIZES = (
    "The file takes pixels from 0 to 255. The model got them normalised by {}; --normalize sets that."
)
TOWER_INTERFACE = ["pixel_values", "image_features"]


def load_against(
    options: AgainstOptions,
    file: OnnxFile,
    sizes: list[Size],
    examples: Examples | None,
    rope_only: bool = False,
    in_folder: bool = False,
) -> tuple[Against, OnnxFile]:
    """Load what --against names. Return it, and the file with the feeder that suits it.

    Args:
        options: The command's options.
        file: The file that is to be compared.
        sizes: The sizes that the user asked for.
        examples: The user's own inputs, if there are any.
        rope_only: Whether only the RoPE is compared, so that a folder's weights are not loaded.
        in_folder: Whether the file is one of a folder's, and so may be a part that has no RoPE.

    Raises:
        RequestError: The source cannot be loaded, or an option needs more than it holds.
    """
    if options.min_snr is not None:
        require_usable_min_snr(options.min_snr, rope_only)
    if options.against is None and not in_folder:
        _refuse_model_options(options, rope_only)
        return Against(), file

    source = located(options.against, options.revision, options.subfolder)
    is_description = _is_description(source, rope_only)
    own_part = part_of(file.kind, source) if in_folder or not options.part else FilePart()
    if in_folder and not own_part.has_rope:
        return _without_rope(file, None if is_description else source)
    if source is None:
        return Against(), file

    part = own_part.name or options.part
    if is_description:
        # Only a description of the RoPE is loaded, and no model.
        assert isinstance(source, str | os.PathLike)
        stage(f"Loading {os.fspath(source)}")
        variants = _of_one_part(load(source, part=part), options.layer_type)
        file = _with_patch_size(file, variants[0])
        if options.min_snr is not None:
            raise RequestError(
                f"--min-snr needs the model's weights, and {source} has none.", "Name its folder."
            )
        return matched(Against(variants), file, sizes)

    from rope_export.backbones.loading.image_ends import with_image_ends
    from rope_export.backbones.loading.resolve import load_backbone
    from rope_export.verification.outputs.model_inputs import ModelInputs

    # A file that holds both halves of an encoder-decoder is no one kind.
    is_one_half = file.signature.has_axis("source") or file.kind in (FileKind.ENCODER, FileKind.AUDIO_ENCODER)
    backbone = load_backbone(
        source, part, _output_widths(file.model), examples, file.kind if is_one_half else None
    )
    ends = _image_ends(options, source, file)
    backbone = with_image_ends(backbone, ends)
    if ends.normalization:
        backbone.notes.append(NORMALIZES.format(ends.normalization))
    against = against_backbone(backbone, options.layer_type)
    if rope_only and not against.variants:
        raise RequestError(
            f"{backbone.name} does not say what its RoPE is.",
            "Name a config.json or a spec file, or leave out --rope-only.",
        )
    return matched(against, file.fed_by(ModelInputs(backbone, file.model, sizes).reading_feeder), sizes)


def _image_ends(options: AgainstOptions, source: object, file: OnnxFile) -> ImageEnds:
    """Return the form of the model that the file is. Its own word on the numbers counts last."""
    ends = recorded_image_ends(file.model)
    if options.normalize is not None:
        return replace(ends, normalization=asked_normalization(options.normalize, source))
    if ends.normalization:
        return replace(ends, normalization=own_normalization(source) or ends.normalization)
    return ends


def _is_description(source: object, rope_only: bool) -> bool:
    """Tell whether only a source's settings are to be read, and no weights."""
    if not isinstance(source, str | os.PathLike) or is_function(source):
        return False
    return rope_only or not has_weights(source)


def _without_rope(file: OnnxFile, checkpoint: "Model | None") -> tuple[Against, OnnxFile]:
    """Return what a part with no RoPE is held to. It is run only where exporters agree on its interface."""
    only_loaded = Against(has_rope=False, lacks_runs=ONLY_LOADED), file
    names = [info.name for info in (*file.signature.inputs, *file.signature.outputs)]
    is_embeddings = file.kind is FileKind.EMBEDDINGS
    if not is_embeddings and names != TOWER_INTERFACE:
        return only_loaded
    if config_document(checkpoint) is None:
        return (Against(has_rope=False), file) if is_embeddings else only_loaded

    from rope_export.backbones.loading.resolve import load_backbone
    from rope_export.verification.outputs.model_inputs import ModelInputs

    assert checkpoint is not None
    try:
        backbone = load_backbone(checkpoint, kind=file.kind)
        return against_backbone(backbone), file.fed_by(ModelInputs(backbone, file.model, []).feeder)
    except UnsupportedError:
        if is_embeddings:
            raise
        return only_loaded


def _refuse_model_options(options: AgainstOptions, rope_only: bool) -> None:
    """Raise RequestError if an option was given that means nothing without --against."""
    given = {
        "--part": options.part,
        "--normalize": options.normalize,
        "--image": options.image,
        "--layer-type": options.layer_type,
        "--rope-only": rope_only,
        "--min-snr": options.min_snr is not None,
        "--revision": options.revision,
        "--subfolder": options.subfolder,
    }
    for option, value in given.items():
        if value:
            raise RequestError(
                f"{option} needs a model to compare with.", "Add --against, or use `show` for the file alone."
            )


def _with_patch_size(file: OnnxFile, variant: Variant) -> OnnxFile:
    """Feed an image model whole patches of the size that its config states."""
    signature = file.signature
    config = variant.upstream.config if variant.upstream else None
    patch_size = getattr(config, "patch_size", None)
    if isinstance(patch_size, int) and signature.having(Role.PIXELS):
        return file.fed_by(Feeder(replace(signature, patch_size=patch_size)))
    return file


def _output_widths(model: ir.Model) -> dict[str, int | None]:
    """Return the length of the last axis of each output but the cache, by which a model's head is chosen."""
    widths = {}
    for output in model.graph.outputs:
        width = output.shape[-1] if output.shape else None
        if not is_cache_name(str(output.name)):
            widths[str(output.name)] = width if isinstance(width, int) else None
    return widths


def require_usable_min_snr(min_snr: object, rope_only: bool) -> None:
    if not isinstance(min_snr, int | float) or not math.isfinite(min_snr):
        raise RequestError(f"--min-snr {brief(min_snr)} is not a number.", "Give decibels, such as 15.")
    if rope_only:
        raise RequestError("--rope-only runs nothing for --min-snr to judge.", "Give one of them.")


def against_backbone(backbone: "Backbone", layer_type: str | None = None) -> Against:
    """Return a loaded model as what to compare with, together with its RoPEs if they are known."""
    if not backbone.has_rope:
        return Against(backbone=backbone, has_rope=False)
    try:
        variants = [replace(variant, source=backbone.name) for variant in backbone.declared_variants()]
    except RequestError as error:
        note = f"The model's RoPE is not known, so only outputs were compared. {error.cause}"
        return Against((), backbone, [note])
    return Against(_of_one_part(variants, layer_type) if variants else (), backbone)


def _of_one_part(variants: list[Variant], layer_type: str | None) -> list[Variant]:
    """Return the variants, or those of `layer_type`. Raise RequestError if they are of several parts."""
    parts = list(dict.fromkeys(variant.part for variant in variants))
    if len(parts) > 1:
        raise RequestError(
            f"{variants[0].source} has {len(parts)} parts with RoPE.",
            f"Choose with --part {' or '.join(parts)}.",
        )
    if layer_type is None:
        return variants
    # A user who names a layer type speaks for every layer of the file.
    return [replace(variant, layers=(), plain_layers=()) for variant in select(variants, None, layer_type)]
