"""Which of a model's RoPEs each attention layer of a file should have, and whether it has one at all."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rope_export.core import codes
from rope_export.detect.attention import Attention
from rope_export.sources.variant import Variant
from rope_export.verification.rope.differences import Difference


class UnreadableError(Exception):
    """The message completes "The RoPE could not be compared: ..."."""


@dataclass(frozen=True)
class Layer:
    # The model's own number for it.
    index: int
    # Empty for a layer with no RoPE. A spec file with several layer types does not say which is whose.
    variants: tuple[Variant, ...]


def match_layers(attentions: Sequence[Attention], variants: Sequence[Variant]) -> dict[int, Layer]:
    """By the file's own count of its layers."""
    own = sorted({each.layer for each in attentions})
    rotating = {index: variant for variant in variants for index in variant.layers}
    indices = sorted({*rotating, *variants[0].plain_layers})
    if len(own) == len(indices):
        return {
            at: Layer(index, (rotating[index],) if index in rotating else ())
            for at, index in zip(own, indices, strict=True)
        }
    own_rotating = sorted({each.layer for each in attentions if each.q.rotations or each.k.rotations})
    if rotating and len(own_rotating) == len(rotating):
        # The others belong to a head or a pooler, which the config does not count.
        matched = {
            at: Layer(index, (rotating[index],))
            for at, index in zip(own_rotating, sorted(rotating), strict=True)
        }
        return {at: matched.get(at, Layer(at, ())) for at in own}
    if rotating and (len(variants) > 1 or variants[0].plain_layers) and own:
        raise UnreadableError(
            f"the file has {len(own)} attention layers and the model {len(indices)}, which are not all alike"
        )
    return {at: Layer(at, tuple(variants)) for at in own}


def layer_differences(attention: Attention, layer: Layer) -> Iterator[Difference]:
    sides = {"q": attention.q, "k": attention.k}
    if not layer.variants:
        if any(each.rotations for each in sides.values()):
            yield _difference("the file rotates, and the model has no RoPE there", attention)
        return
    if doubt := next((each.doubt for each in sides.values() if each.unrotated and each.doubt), None):
        yield Difference(codes.ROPE_UNREADABLE, doubt)
    elif bare := [name for name, each in sides.items() if each.unrotated]:
        rotated = "neither q nor k" if len(bare) == 2 else f"only {'k' if bare == ['q'] else 'q'}"
        yield _difference(f"the file rotates {rotated}, and the model both", attention)
    if twice := [name for name, each in sides.items() if each.twice]:
        yield _difference(f"the file rotates {' and '.join(twice)} twice", attention)
    if attention.v.rotations:
        yield _difference("the file rotates v too", attention)
    elif (
        attention.q.rotations
        and attention.k.rotations
        and len({each.pattern.order for side in sides.values() for each in side.rotations}) > 1
    ):
        yield Difference(
            codes.ROPE_PAIRING,
            "the file writes the channels of q and of k in different orders",
            node=attention.node,
        )


def _difference(text: str, attention: Attention) -> Difference:
    return Difference(codes.ROPE_LAYERS, text, node=attention.node)
