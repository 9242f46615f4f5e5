"""Defines a variant: one RoPE of a source, with the account of where its values came from.

A source has several variants if its parts or its layer types rotate in different ways.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rope_export.core.position_range import IMAGE_SIDE, PositionRange
from rope_export.core.rope import Rope
from rope_export.sources.families import Family
from rope_export.verdict.results import Subject


@dataclass(frozen=True, eq=False)
class Upstream:
    """The transformers model that a RoPE was read from, and that its graph is proven against."""

    config: Any
    family: Family
    # The names of the attention modules to ask: one for each way in which the layers behave.
    layers: tuple[str, ...]
    # How often one run of the model attends with this RoPE. Some layers do so twice.
    attention_calls: int = 0
    # For an encoder-decoder whose halves share the config: whether the file is its decoder, if that is known.
    is_decoder_half: bool | None = None


@dataclass(frozen=True)
class Variant:
    """One RoPE of a source: that of one part and one layer type."""

    rope: Rope
    # The content of a spec file that gives this RoPE alone, with every default filled in.
    spec: dict[str, Any]
    # The keys of `spec` that the source left to their defaults.
    defaults: tuple[str, ...] = ()
    source: str = ""
    part: str = "text"
    layer_type: str | None = None
    notes: tuple[str, ...] = ()
    # The shape of a fixed-size graph, unless the request says otherwise.
    heads: int = 1
    kv_heads: int = 1
    prefix_tokens: int = 0
    upstream: Upstream | None = None
    # The layers that use this RoPE, and the attention layers of the same part that use none.
    layers: tuple[int, ...] = ()
    plain_layers: tuple[int, ...] = ()
    # The number of positions that the model is meant for, if it is a text model that says.
    context: int | None = None

    @property
    def label(self) -> str:
        """The source's name for reports, with the part and the layer type where they tell variants apart."""
        details = []
        if self.part != "text" and self.rope.kind != "grid":
            details.append(self.part)
        if self.layer_type:
            details.append(self.layer_type)
        return f"{self.source} ({', '.join(details)})" if details else self.source

    def position_range(self, max_position: int | None = None) -> PositionRange:
        """Return the range over which a file must have this RoPE."""
        side = self._image_side if self.rope.two_dimensional else None
        return PositionRange.to_judge(max_position, self.context, side)

    @property
    def _image_side(self) -> int:
        config = self.upstream.config if self.upstream else None
        if config and config.model_type == "pixtral":
            # Pixtral numbers its patches on the largest image that it takes.
            return config.image_size // config.patch_size
        return IMAGE_SIDE

    def subject(self, dtype: str, provider: str, target: str, graph: str, label: str = "") -> Subject:
        """Return what a report says was checked, when that is this RoPE in the given setup."""
        return Subject(
            source=self.source,
            label=label or self.label,
            dtype=dtype,
            provider=provider,
            target=target,
            graph=graph,
            part=self.part,
            layer_type=self.layer_type,
        )


def with_shared_context(layer_types: Sequence[Variant]) -> list[Variant]:
    """Return the variants of one model's layer types, each with the longest context of any.

    A model may scale only some of its layer types, and yet every layer sees every position.
    """
    context = max((variant.context or 0 for variant in layer_types), default=0)
    shared = []
    for variant in layer_types:
        rope = replace(variant.rope, context=max(variant.rope.context, context))
        shared.append(replace(variant, rope=rope, context=context or None))
    return shared
