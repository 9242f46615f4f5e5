"""What --against names: a model with weights, or only a description of its RoPE."""

import math
import os
from dataclasses import replace
from typing import TYPE_CHECKING

import onnx_ir as ir

from rope_export.core.errors import RequestError, brief
from rope_export.core.sizes import Size
from rope_export.onnx_files.example_inputs import Examples
from rope_export.onnx_files.interface.cache_roles import is_cache_name
from rope_export.onnx_files.interface.feeding import Feeder
from rope_export.onnx_files.interface.roles import infer_signature
from rope_export.onnx_files.interface.signature import Role
from rope_export.request.options import AgainstOptions
from rope_export.sources.checkpoint import has_weights, is_function
from rope_export.sources.hub import located
from rope_export.sources.resolve import load, select
from rope_export.sources.variant import Variant
from rope_export.verification.against import Against

if TYPE_CHECKING:
    from rope_export.backbones.reference.backbone import Backbone


def load_against(
    options: AgainstOptions,
    model: ir.Model,
    sizes: list[Size],
    examples: Examples | None,
    rope_only: bool = False,
) -> tuple[Against, Feeder]:
    """With an eager model, the file is fed as that describes its inputs."""
    source, part, layer_type = options.against, options.part, options.layer_type
    if options.min_snr is not None:
        _require_ratio(options.min_snr, rope_only)
    if source is None:
        for option, value in (
            ("--part", part),
            ("--layer-type", layer_type),
            ("--rope-only", rope_only),
            ("--min-snr", options.min_snr is not None),
            ("--revision", options.revision),
            ("--subfolder", options.subfolder),
        ):
            if value:
                raise RequestError(
                    f"{option} needs a model to compare with.",
                    "Add --against, or use `show` for the file alone.",
                )
        return Against(), Feeder(infer_signature(model))
    source = located(source, options.revision, options.subfolder)
    if (
        isinstance(source, str | os.PathLike)
        and not is_function(source)
        and (rope_only or not has_weights(source))
    ):
        variants, signature = _of_one_part(load(source, part=part), layer_type), infer_signature(model)
        if options.min_snr is not None:
            raise RequestError(
                f"--min-snr needs the model's weights, and {source} has none.", "Name its folder."
            )
        config = variants[0].upstream.config if variants[0].upstream else None
        if isinstance(patch := getattr(config, "patch_size", None), int) and signature.having(Role.PIXELS):
            signature = replace(signature, patch_size=patch)
        return Against(variants), Feeder(signature)
    from rope_export.backbones.loading.resolve import load_backbone
    from rope_export.verification.outputs.model_inputs import ModelInputs

    widths = {str(value.name): value.shape[-1] if value.shape else None for value in model.graph.outputs}
    outputs = {
        name: width if isinstance(width, int) else None
        for name, width in widths.items()
        if not is_cache_name(name)
    }
    backbone = load_backbone(source, part, outputs, examples)
    against = against_backbone(backbone, layer_type)
    if rope_only and not against.variants:
        raise RequestError(
            f"{backbone.name} does not say what its RoPE is.",
            "Name a config.json or a spec file, or leave out --rope-only.",
        )
    return against, ModelInputs(backbone, model, sizes).feeder


def _require_ratio(min_snr: object, rope_only: bool) -> None:
    if not isinstance(min_snr, int | float) or not math.isfinite(min_snr):
        raise RequestError(f"--min-snr {brief(min_snr)} is not a number.", "Give decibels, such as 15.")
    if rope_only:
        raise RequestError("--rope-only runs nothing for --min-snr to judge.", "Give one of them.")


def against_backbone(backbone: "Backbone", layer_type: str | None = None) -> Against:
    try:
        variants = [replace(each, source=backbone.name) for each in backbone.declared_variants()]
    except RequestError as error:
        return Against(
            (), backbone, [f"The model's RoPE is not known, so only outputs were compared. {error.cause}"]
        )
    return Against(_of_one_part(variants, layer_type) if variants else (), backbone)


def _of_one_part(variants: list[Variant], layer_type: str | None) -> list[Variant]:
    parts = list(dict.fromkeys(variant.part for variant in variants))
    if len(parts) > 1:
        raise RequestError(
            f"{variants[0].source} has {len(parts)} parts with RoPE.",
            f"Choose with --part {' or '.join(parts)}.",
        )
    # The user then speaks for every layer of the file.
    return (
        variants
        if layer_type is None
        else [replace(each, layers=(), plain_layers=()) for each in select(variants, None, layer_type)]
    )
