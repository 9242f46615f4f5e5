"""`show FILE.onnx`: the RoPE that a file holds, read without its weights."""

from dataclasses import dataclass
from pathlib import Path

from rope_export.core.errors import RequestError, RunError
from rope_export.detect.description import describe
from rope_export.detect.sites import detect_rope
from rope_export.onnx_files.interface.feeding import Feeder
from rope_export.onnx_files.interface.roles import infer_signature
from rope_export.onnx_files.operator_definitions import as_specified
from rope_export.onnx_files.paged_attention import unpaged
from rope_export.onnx_files.reading import open_without_weights
from rope_export.verdict.results import FoundRope


@dataclass(frozen=True)
class Contents:
    ropes: list[FoundRope]
    # Attention layers in which q or k is not rotated, and why some of those may be all the same.
    plain_layers: list[int]
    doubts: list[str]


def read_contents(path: Path) -> Contents:
    """Describe the RoPEs in an ONNX file. Raises RequestError if the file or its RoPE cannot be read."""
    model = as_specified(unpaged(open_without_weights(path).model))
    try:
        found = detect_rope(model, Feeder(infer_signature(model)))
    except RunError as error:
        raise RequestError(
            f"{path}: its RoPE could not be read. {error}", "Run `rope-export check` on it."
        ) from error
    bare = [
        (attention.layer, side.doubt)
        for attention in found.attentions
        for side in (attention.q, attention.k)
        if side.unrotated
    ]
    doubts = [f"layer {layer}: {doubt}" for layer, doubt in dict(bare).items() if doubt]
    plain = sorted({layer for layer, doubt in bare if not doubt})
    return Contents([describe(found, site) for site in found.sites], plain, doubts or found.left_alone)
