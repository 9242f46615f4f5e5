"""Matches a file with its part of a model: a tower's order of patches, or one half of an encoder-decoder."""

from collections.abc import Sequence
from dataclasses import replace

from rope_export.core.errors import NotRunError, UnsupportedError, brief
from rope_export.core.scenarios import Step
from rope_export.core.sizes import Size
from rope_export.onnx_files.interface.feeding import Feeder
from rope_export.onnx_files.interface.file_kinds import FileKind
from rope_export.onnx_files.interface.roles import infer_signature
from rope_export.onnx_files.interface.signature import CONTENT, Role, TensorInfo
from rope_export.onnx_files.metadata import recorded_grid
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.sources.variant import Variant
from rope_export.verification.against import Against


def matched(against: Against, file: OnnxFile, sizes: Sequence[Size]) -> tuple[Against, OnnxFile]:
    """Return the model and the file, each with what the other says about it."""
    upstream = against.variants[0].upstream if against.variants else None
    if upstream is None:
        return against, file
    if getattr(upstream.config, "is_encoder_decoder", False):
        return replace(against, variants=_of_one_half(against.variants, file)), file
    if not against.variants[0].rope.two_dimensional:
        return against, file

    from rope_export.backbones.vision_towers import Patches

    laid_out = _with_layouts(file, against.variants[0], sizes, has_weights=against.backbone is not None)
    if laid_out:
        return against, laid_out
    if against.backbone and isinstance(against.backbone.inputs, Patches):
        # The order of its patches is not known, so only the outputs can judge it.
        return replace(against, variants=()), file
    return against, file


def _of_one_half(variants: Sequence[Variant], file: OnnxFile) -> Sequence[Variant]:
    """Return the RoPE of an encoder-decoder with the layers of the half that the file is."""
    from rope_export.sources.upstream.attention import model_layers

    kind = file.kind
    is_decoder = file.signature.has_axis("source")
    is_whole_model = kind is FileKind.DECODER and not is_decoder
    if len(variants) != 1 or variants[0].upstream is None or is_whole_model:
        return variants
    upstream = replace(variants[0].upstream, is_decoder_half=is_decoder)
    try:
        [stack] = model_layers(upstream)
    except (NotRunError, ValueError):  # The layers are then held to either half's, or meet the same error.
        return variants
    upstream = replace(upstream, attention_calls=len(stack))
    return [replace(variants[0], upstream=upstream, layers=tuple(range(len(stack))))]


def _with_layouts(
    file: OnnxFile, variant: Variant, sizes: Sequence[Size], has_weights: bool
) -> OnnxFile | None:
    """Return a tower's file with a feeder that knows the order of its patches, if that can be had."""
    from rope_export.backbones.tower_layouts import tower_layouts

    assert variant.upstream is not None
    signature = infer_signature(file.model)
    layouts = tower_layouts(variant.upstream)
    if layouts is None:
        return None
    known_names = layouts.at(Step(Size(1))).inputs
    # Processors call it image_grid_thw or video_grid_thw.
    names = {info.name for info in signature.inputs if info.name in known_names or "grid_thw" in info.name}
    others = [info for info in signature.inputs if info.name not in names]
    if names and len(others) > 1 and not has_weights:
        unknown = ", ".join(brief(info.name) for info in others)
        raise UnsupportedError(
            f"One of the tower's inputs {unknown} holds its patches, and how to make the rest is not known.",
            f"Name them as transformers does: {', '.join(known_names)}.",
        )
    if len(others) != 1 or others[0].role not in CONTENT:
        return None

    # A tower either is told the layout of any number of patches, or has one grid's built in.
    is_fixed = others[0].shape[0] is not None
    has_own_grid = bool(recorded_grid(file.model)) or any(size.grid for size in sizes)
    takes_layout = bool(names) and not is_fixed
    has_constant_layout = not names and is_fixed and has_own_grid
    if not takes_layout and not has_constant_layout:
        return None
    inputs = tuple(_as_layout(info) if info.name in names else _as_patches(info) for info in signature.inputs)
    signature = replace(signature, inputs=inputs, merge=layouts.merge, layout_inputs=frozenset(names))
    return file.fed_by(Feeder(signature, layouts=layouts))


def _as_layout(info: TensorInfo) -> TensorInfo:
    role = Role.DATA if info.role == Role.IDS else info.role
    axes = info.axes if role == Role.POSITIONS else ("",) * len(info.shape)
    return replace(info, role=role, axes=axes, says_where=True)


def _as_patches(info: TensorInfo) -> TensorInfo:
    return replace(info, role=Role.DATA, axes=("tokens", *[""] * (len(info.shape) - 1)))
