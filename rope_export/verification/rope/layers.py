"""Works out which of a model's RoPEs each attention layer of a file should have, if any."""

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
    """The layer of the model that one of the file's attention layers is taken for."""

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
    # The keys are the file's own numbers for its layers.
    layers: dict[int, Layer]
    # For a file that is one part of the model: which layers it was taken for.
    part: str = ""
    # For a file that is no part, and has another number of layers than the model: both numbers.
    miscount: str = ""


def match_layers(
    attentions: Sequence[Attention], variants: Sequence[Variant], signature: Signature
) -> LayerMatch:
    """Match each of the file's attention layers with one of the model's.

    Raises:
        UnreadableError: The model's layers differ, and nothing says which of them the file has.
    """
    file_layers = sorted({attention.layer for attention in attentions})
    variant_by_layer = {}
    for variant in variants:
        for index in variant.layers:
            variant_by_layer[index] = variant
    model_layers = sorted({*variant_by_layer, *variants[0].plain_layers})

    unplaced = {number: Layer(number, tuple(variants), is_placed=False) for number in file_layers}
    upstream = variants[0].upstream
    # A spec file does not say how many layers there are.
    if not file_layers or not variant_by_layer or upstream is None:
        return LayerMatch(unplaced)
    if len(file_layers) == len(model_layers):
        return LayerMatch(_paired(file_layers, model_layers, variant_by_layer))

    rotating_layers = sorted(
        {attention.layer for attention in attentions if attention.q.rotations or attention.k.rotations}
    )
    if len(rotating_layers) == len(variant_by_layer) and len(file_layers) > len(model_layers):
        extra = {number: Layer(number, (), is_extra=True) for number in file_layers}
        return LayerMatch(extra | _paired(rotating_layers, sorted(variant_by_layer), variant_by_layer))

    are_alike = len(variants) == 1 and not variants[0].plain_layers
    counts = f"the file has {counted(len(file_layers), 'attention layer')}, and the model {len(model_layers)}"
    extent = extent_of(signature, upstream)
    if are_alike and len(file_layers) == upstream.attention_calls:
        return LayerMatch(unplaced)
    if extent.is_whole or (extent.is_counted and len(rotating_layers) > len(model_layers)):
        return LayerMatch(unplaced if are_alike else {}, miscount=counts)

    if part_layers := extent.layers_among(model_layers, len(file_layers)):
        part = f"{named_layers(part_layers)} of the model's {len(model_layers)}"
        return LayerMatch(_paired(file_layers, part_layers, variant_by_layer), part)
    if not are_alike:
        raise UnreadableError(f"{counts}, which are not all alike")
    return LayerMatch(unplaced, f"any {len(file_layers)} of the model's layers, which are all alike")


def _paired(
    file_layers: Sequence[int], model_layers: Sequence[int], variant_by_layer: dict[int, Variant]
) -> dict[int, Layer]:
    """Take each of the file's layers for the model's layer at the same place in the list."""
    layers = {}
    for number, index in zip(file_layers, model_layers, strict=True):
        variants = (variant_by_layer[index],) if index in variant_by_layer else ()
        layers[number] = Layer(index, variants)
    return layers


def layer_differences(attention: Attention, layer: Layer) -> Iterator[Difference]:
    """Yield what the layer's nodes suggest. That is reported only if running the layer does not clear it."""
    sides = {"q": attention.q, "k": attention.k}
    if not layer.variants:
        if any(history.rotations for history in sides.values()):
            yield _difference("the file rotates, and the model has no RoPE there", attention)
        return

    unrotated = [name for name, history in sides.items() if history.unrotated]
    unreadable_reasons = [sides[name].doubt for name in unrotated if sides[name].doubt]
    if unreadable_reasons:
        yield Difference(codes.ROPE_UNREADABLE, unreadable_reasons[0])
    elif len(unrotated) == len(sides):
        yield _difference("the file rotates neither q nor k, and the model both", attention)
    elif unrotated:
        rotated = "k" if unrotated == ["q"] else "q"
        yield _difference(f"the file rotates only {rotated}, and the model both", attention)

    if twice := [name for name, history in sides.items() if history.twice]:
        yield _difference(f"the file rotates {' and '.join(twice)} twice", attention)

    if attention.v.rotations:
        yield _difference("the file rotates v too", attention)
    elif _writes_in_different_orders(attention):
        text = "the file writes the channels of q and of k in different orders"
        yield Difference(codes.ROPE_PAIRING, text, node=attention.node)


def _writes_in_different_orders(attention: Attention) -> bool:
    if not attention.q.rotations or not attention.k.rotations:
        return False
    orders = {rotation.pattern.order for rotation in attention.q.rotations | attention.k.rotations}
    return len(orders) > 1


def _difference(text: str, attention: Attention) -> Difference:
    return Difference(codes.ROPE_LAYERS, text, node=attention.node)
