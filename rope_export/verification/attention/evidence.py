"""Proves every attention layer of a file. Layers with the same nodes and constants are proven once."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from rope_export.core.errors import NotRunError, RunError
from rope_export.detect.attention.cuts import Cut, Cutter, NoCutError
from rope_export.detect.attention.search import Attention
from rope_export.detect.attention.token_axis import follows_other_axis
from rope_export.detect.probes import far_probe
from rope_export.onnx_files.interface.feeding import Feeder
from rope_export.onnx_files.interface.signature import Role
from rope_export.sources.variant import Variant
from rope_export.system.stages import progress
from rope_export.verification.attention.binder import LayerBinder
from rope_export.verification.attention.equal_layers import Likeness
from rope_export.verification.attention.layer import LayerJudge
from rope_export.verification.attention.references import LayerReference, ModelReference
from rope_export.verification.attention.results import LayerResult
from rope_export.verification.attention.rope_alone import BareProof
from rope_export.verification.attention.setup import Setup
from rope_export.verification.rope.evidence import RopeEvidence, own_order
from rope_export.verification.rope.layers import Layer

if TYPE_CHECKING:
    from rope_export.sources.upstream.attention import ModelLayer


@dataclass
class AttentionEvidence:
    # Whether the layers were held to a model's, and not only to their rotation.
    has_model: bool
    # By the model's number for each layer.
    layers: dict[int, LayerResult] = field(default_factory=dict)
    cuts: dict[int, Sequence[Cut]] = field(default_factory=dict)
    # For a file that is RoPE and nothing else.
    bare: LayerResult | None = None

    @property
    def results(self) -> list[LayerResult]:
        return [self.bare] if self.bare else list(self.layers.values())

    @property
    def unproven_boundaries(self) -> list[int]:
        """The lengths that only the outputs can still vouch for."""
        unproven = (result for result in self.results if not (self.has_model and result.is_clean))
        return sorted({length for result in unproven for length in result.boundaries})


def prove_attention(rope: RopeEvidence, variants: Sequence[Variant]) -> AttentionEvidence:
    """Run each layer. Whatever keeps one from running becomes a gap in its result.

    Args:
        rope: What reading the file has shown of its RoPE and its layers.
        variants: The model's RoPEs. If the first has no transformers model, only the rotation is compared.
    """
    return _Prover(rope, variants).run()


@dataclass(frozen=True)
class _Proven:
    """A result that also holds for later layers with the same nodes and the same `kept` constants."""

    result: LayerResult
    # The contents of those small constants that kept their own values, by their place among them all.
    kept: dict[int, Hashable]


class _Prover:
    def __init__(self, rope: RopeEvidence, variants: Sequence[Variant]) -> None:
        self._rope = rope
        self._detection = rope.found
        self._variants = variants
        self._signature = rope.found.evaluator.feeder.signature
        self._likeness = Likeness(
            rope.found.probes, far_probe(rope.found.evaluator), self._signature.longest_pasts
        )
        self._proven: dict[Hashable, list[_Proven]] = {}

    def run(self) -> AttentionEvidence:
        evidence = AttentionEvidence(has_model=self._variants[0].upstream is not None)
        if self._detection.outputs:
            evidence.bare = self._prove_bare()

        by_layer: dict[int, list[Attention]] = {}
        for attention in self._detection.attentions:
            by_layer.setdefault(attention.layer, []).append(attention)

        cutter = Cutter(self._detection)
        for place, (number, attentions) in enumerate(sorted(by_layer.items())):
            layer = self._rope.layers.get(number)
            if layer is None or layer.is_extra:
                continue
            try:
                with progress("layer", place + 1, len(by_layer)):
                    cuts = cutter.cuts(attentions)
                    evidence.cuts[layer.index] = cuts
                    result = self._prove_layer(cuts, place, layer, evidence.cuts)
            except (RunError, NotRunError) as error:
                result = _unknown(error)
            evidence.layers[layer.index] = result
        return evidence

    def _prove_bare(self) -> LayerResult:
        used = [use.variant for use in self._rope.uses] or self._variants
        try:
            return BareProof(self._setup, used[0].rope).run()
        except (RunError, NotRunError) as error:
            return _unknown(error)

    def _prove_layer(
        self, cuts: Sequence[Cut], place: int, layer: Layer, cuts_so_far: dict[int, Sequence[Cut]]
    ) -> LayerResult:
        """Prove the layer at this place among the file's, or return the result of an equal one."""
        if reason := own_order(self._signature, self._variants[0]):
            raise NotRunError(reason)
        if self._follows_other_axis:
            raise NotRunError("its tokens lie along an input axis that was not recognised as the token axis")
        if self._signature.having(Role.TABLES):
            unknown = LayerResult.unknown("its tables are inputs, in a form that is not known")
            return replace(unknown, takes_tables=True)

        binder = LayerBinder(self._setup, cuts)
        models = self._model_layers(place, layer)
        borrows = _reads_another_layer(cuts, layer.index, cuts_so_far)
        file_form = tuple(self._likeness.of(cut, binder.slots[cut]) for cut in cuts)
        layouts = self._detection.evaluator.feeder.layouts
        model_kinds: tuple[Hashable, ...] = tuple(
            (model.kind, bool(layouts and layouts.is_windowed(model.name))) for model in models
        )
        key = file_form, model_kinds or tuple(variant.rope for variant in layer.variants), borrows
        slots = [(cut, slot) for cut in cuts for slot in binder.slots[cut]]

        def content(number: int) -> Hashable:
            cut, slot = slots[number]
            return self._likeness.content_of(cut.constants[slot])

        for proven in self._proven.get(key, ()):
            if all(content(number) == kept for number, kept in proven.kept.items()):
                return proven.result

        result = self._judge(binder, models, layer, borrows)
        kept = {
            number: content(number) for number, (_, slot) in enumerate(slots) if slot not in result.stand_ins
        }
        self._proven.setdefault(key, []).append(_Proven(result, kept))
        return result

    def _judge(
        self, binder: LayerBinder, models: Sequence["ModelLayer"], layer: Layer, borrows: bool
    ) -> LayerResult:
        try:
            projections = (projection for model in models for projection in model.shape.projections)
            if borrows and all(projection.is_own for projection in projections):
                raise NotRunError("it reads a projection of an earlier layer, and the model's does not")
            return LayerJudge(self._setup, binder).prove(self._references(binder, models, layer))
        except (RunError, NotRunError) as error:
            return _unknown(error)

    def _references(
        self, binder: LayerBinder, models: Sequence["ModelLayer"], layer: Layer
    ) -> list[LayerReference]:
        upstream = self._variants[0].upstream
        if upstream is None:
            references = []
            for variant in layer.variants:
                references += binder.rotation_references(variant.rope)
            return references
        rope = layer.variants[0].rope if layer.variants else None
        return [ModelReference(model, rope, upstream.family.axis_count) for model in models]

    def _model_layers(self, place: int, layer: Layer) -> list["ModelLayer"]:
        """Return the model's layer in this place, or one of each kind where the place is not known."""
        if self._variants[0].upstream is None:
            return []
        stacks = self._stacks
        if isinstance(stacks, NotRunError):
            raise stacks

        # Where an encoder and a decoder share a config, the nearer one names the cause.
        nearest_first = stacks[::-1] if self._signature.decodes else stacks
        models = [model for stack in nearest_first for model in stack]
        if not models:
            raise NotRunError("transformers' attention module for this model cannot be run by itself")

        if len(stacks) == 1:
            if len(models) == len(self._rope.layers):
                return [models[place]]
            with_same_index = [model for model in models if model.index == layer.index]
            if with_same_index and layer.is_placed:
                return _one_of_each_kind(with_same_index)
        return _one_of_each_kind(models)

    @cached_property
    def _follows_other_axis(self) -> bool:
        return follows_other_axis(self._detection)

    @cached_property
    def _stacks(self) -> "list[list[ModelLayer]] | NotRunError":
        """The layers of the model's encoder and decoder, or the error, which is then cached too."""
        from rope_export.sources.upstream.attention import model_layers

        assert self._variants[0].upstream is not None
        try:
            return model_layers(self._variants[0].upstream)
        except NotRunError as error:
            return error

    @cached_property
    def _setup(self) -> Setup:
        rope = self._rope
        swept = [rotation for use in rope.uses if use.is_judged for rotation in use.rotations]
        rotations = [rotation for site in self._detection.sites for rotation in site.rotations]
        regions = [rotation.region for rotation in rotations if rotation.region]
        return Setup(
            detection=self._detection,
            feeder=self._feeder(),
            count=rope.count,
            fixed_grid=rope.fixed_grid,
            swept_tables={table.value for rotation in swept for table in rotation.tables},
            swept_nodes={rotation.node for rotation in swept},
            rotation_nodes={node for region in regions for node in region.nodes},
        )

    def _feeder(self) -> Feeder:
        """Return the file's feeder, with the model's window if the mask needs it.

        A mask with an axis of queries is made by the caller, who must then know that window.
        """
        feeder = self._detection.evaluator.feeder
        has_queries = any("tokens" in info.axes for info in self._signature.having(Role.MASK))
        if not has_queries or self._variants[0].upstream is None or isinstance(self._stacks, NotRunError):
            return feeder

        by_kind = {model.kind: model for model in self._stacks[-1]}
        shapes = [model.shape for model in by_kind.values()]
        windows = [layer_shape.window for layer_shape in shapes if layer_shape.window]
        return replace(
            feeder,
            causal=self._signature.decodes or all(layer_shape.is_causal for layer_shape in shapes),
            window=min(windows, default=None),
            every_layer_slides=len(windows) == len(shapes),
        )


def _reads_another_layer(cuts: Sequence[Cut], index: int, cuts_by_layer: dict[int, Sequence[Cut]]) -> bool:
    """Tell whether the cuts of layer `index` read a projection that another layer reads too."""
    sources = {source for cut in cuts for source in cut.sources}
    for other_index, other_cuts in cuts_by_layer.items():
        if other_index != index and any(not sources.isdisjoint(cut.sources) for cut in other_cuts):
            return True
    return False


def _one_of_each_kind(models: Sequence["ModelLayer"]) -> list["ModelLayer"]:
    """Return the first layer of each kind. The kinds are in the order of their last layers."""
    by_kind = {model.kind: model for model in reversed(models)}
    return list(reversed(by_kind.values()))


def _unknown(error: Exception) -> LayerResult:
    """Return the result of a layer that this error kept from running."""
    text = str(error).rstrip(".")
    if isinstance(error, NoCutError):
        return LayerResult.unknown(f"its attention could not be cut out, since {text}")
    if isinstance(error, NotRunError):
        return LayerResult.unknown(f"its attention could not be compared, since {text}")
    return LayerResult.unknown(f"its attention could not be run alone. {text}")
