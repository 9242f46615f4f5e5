"""Which of a model's RoPEs each attention layer of a file should have, and whether it has one at all."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rope_export.core.sizes import counted, named_layers
from rope_export.detect.attention.search import Attention
from rope_export.onnx_files.interface.signature import Signature
from rope_export.sources.variant import Variant
from rope_export.verdict import codes
from rope_export.verification.differences import Difference
from rope_export.verification.rope.model_parts import extent_of


class UnreadableError(Exception):
    """The message completes "The RoPE could not be compared: ..."."""


@dataclass(frozen=True)
class Layer:
    # The model's own number for it.
    index: int
    # Empty for a layer with no RoPE. A spec file with several layer types does not say which is whose.
    variants: tuple[Variant, ...]
    # False if it could be any of the model's layers.
    is_placed: bool = True
    # It belongs to a head or a pooler, which the config does not count.
    is_extra: bool = False


@dataclass(frozen=True)
class LayerMatch:
    # By the file's own count of its layers.
    layers: dict[int, Layer]
    # For a file that is one part of the model: which layers it was taken for.
    part: str = ""
    # For a file that is no part, and has another number of layers than the model: both numbers.
    miscount: str = ""


def match_layers(
    attentions: Sequence[Attention], variants: Sequence[Variant], signature: Signature
) -> LayerMatch:
    """Raises UnreadableError if the model's layers differ, and nothing says which of them the file has."""
    own = sorted({attention.layer for attention in attentions})
    rotating = {index: variant for variant in variants for index in variant.layers}
    indices = sorted({*rotating, *variants[0].plain_layers})

    def paired(own: Sequence[int], indices: Sequence[int]) -> dict[int, Layer]:
        pairs = zip(own, indices, strict=True)
        return {at: Layer(index, (rotating[index],) if index in rotating else ()) for at, index in pairs}

    alike = {at: Layer(at, tuple(variants), is_placed=False) for at in own}
    # A spec file does not say how many layers there are.
    if not own or not rotating or variants[0].upstream is None:
        return LayerMatch(alike)
    if len(own) == len(indices):
        return LayerMatch(paired(own, indices))
    own_rotating = sorted(
        {attention.layer for attention in attentions if attention.q.rotations or attention.k.rotations}
    )
    if len(own_rotating) == len(rotating) and len(own) > len(indices):
        extra = {at: Layer(at, (), is_extra=True) for at in own}
        return LayerMatch(extra | paired(own_rotating, sorted(rotating)))

    are_alike = len(variants) == 1 and not variants[0].plain_layers
    counts = f"the file has {counted(len(own), 'attention layer')}, and the model {len(indices)}"
    extent = extent_of(signature, variants[0].upstream.config)
    if are_alike and len(own) == variants[0].upstream.attention_calls:
        return LayerMatch(alike)
    if extent.is_whole or (extent.is_counted and len(own_rotating) > len(indices)):
        return LayerMatch(alike if are_alike else {}, miscount=counts)
    if taken := extent.layers_among(indices, len(own)):
        part = f"{named_layers(taken)} of the model's {len(indices)}"
        return LayerMatch(paired(own, taken), part)
    if not are_alike:
        raise UnreadableError(f"{counts}, which are not all alike")
    return LayerMatch(alike, f"any {len(own)} of the model's layers, which are all alike")


def layer_differences(attention: Attention, layer: Layer) -> Iterator[Difference]:
    """Yield what the layer's nodes suggest. That is reported only if running the layer does not clear it."""
    sides = {"q": attention.q, "k": attention.k}
    if not layer.variants:
        if any(history.rotations for history in sides.values()):
            yield _difference("the file rotates, and the model has no RoPE there", attention)
        return
    if doubt := next(
        (history.doubt for history in sides.values() if history.unrotated and history.doubt), None
    ):
        yield Difference(codes.ROPE_UNREADABLE, doubt)
    elif bare := [name for name, history in sides.items() if history.unrotated]:
        rotated = "neither q nor k" if len(bare) == 2 else f"only {'k' if bare == ['q'] else 'q'}"
        yield _difference(f"the file rotates {rotated}, and the model both", attention)
    if twice := [name for name, history in sides.items() if history.twice]:
        yield _difference(f"the file rotates {' and '.join(twice)} twice", attention)
    if attention.v.rotations:
        yield _difference("the file rotates v too", attention)
    elif (
        attention.q.rotations
        and attention.k.rotations
        and len({rotation.pattern.order for side in sides.values() for rotation in side.rotations}) > 1
    ):
        yield Difference(
            codes.ROPE_PAIRING,
            "the file writes the channels of q and of k in different orders",
            node=attention.node,
        )


def _difference(text: str, attention: Attention) -> Difference:
    return Difference(codes.ROPE_LAYERS, text, node=attention.node)
