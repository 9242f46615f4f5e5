"""Describes each of a model's attention layers, and runs it on probes.

A probe is an array that takes the place of a projection's result, so that a layer runs without its matrices.
A small weight is one that lies between the projections, such as a norm's. An expansion is a projection that
reads the result of another, as in latent attention.
"""

import copy
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rope_export.core.errors import NotRunError, summary
from rope_export.core.layer_probes import (
    OTHER,
    Answer,
    K,
    LayerShape,
    ModelProjection,
    Probes,
    Q,
    SmallWeight,
    State,
    V,
)
from rope_export.core.scenarios import Step
from rope_export.sources.upstream.drivers import CROSS_ATTENTION, DRIVERS, layer_index
from rope_export.sources.upstream.oracle import SURVEY_GRID, survey_positions
from rope_export.sources.upstream.probing import EVERY_LAYER, Call, Prober, Run
from rope_export.sources.upstream.quiet import quiet_transformers
from rope_export.sources.upstream.skeleton import NoRotaryError, model_classes, noise
from rope_export.sources.variant import Upstream

# A layer with such a setting behaves in another way once a sequence is that long.
LENGTH_SETTING = re.compile(r"floor_scale|top_?k|keep_window_size|budget")
# These drivers take the positions of one image, with no batch.
UNBATCHED = ("video",)
SETTING_TYPES = (bool, int, float, str, type(None))
# This many tokens are enough to estimate the typical length of a head's vector.
SAMPLED_TOKENS = 256


@contextmanager
def _running_model_code() -> Iterator[None]:
    """Keep transformers quiet, and turn what a model's code raises into NotRunError."""
    try:
        with quiet_transformers():
            yield
    except (NotRunError, MemoryError):
        raise
    except Exception as error:  # a model raises whatever its code does
        raise NotRunError(f"transformers' layer does not run on probes. {summary(error)}") from error


def model_layers(upstream: Upstream) -> list[list["ModelLayer"]]:
    """Return the self-attention layers in the order of their calls, for an encoder and a decoder apart.

    Layers that behave alike share a `kind`.

    Raises:
        NotRunError: The model's code cannot be run in this way.
    """
    config = copy.deepcopy(upstream.config)
    stacks = []
    with _running_model_code():
        is_encoder_decoder = getattr(config, "is_encoder_decoder", False)
        # Given None, the driver chooses the class.
        stack_classes = list(model_classes(type(config)))[:2] if is_encoder_decoder else [None]
        if upstream.is_decoder_half is not None:
            stack_classes = _of_one_half(stack_classes, upstream.is_decoder_half)
        for model_class in stack_classes:
            try:
                prober = Prober(DRIVERS[upstream.family.driver](config, model_class))
            except NoRotaryError:
                continue
            if is_encoder_decoder:
                # Each half of such a model takes other inputs than token ids alone.
                prober.driver.runs_whole = False
            stacks.append(_self_attention_layers(upstream, prober))
    return stacks


def _of_one_half(classes: list[Any], is_decoder: bool) -> list[Any]:
    """Return the class of the decoder or of the encoder, where one config serves for both."""
    word = "Decoder" if is_decoder else "Encoder"
    return [candidate for candidate in classes if candidate and word in candidate.__name__] or classes


def _self_attention_layers(upstream: Upstream, prober: Prober) -> list["ModelLayer"]:
    """Run the prober's model once on noise, and return a layer for each call of self-attention."""

    def project(name: str, x: Tensor) -> Tensor:
        return noise((*x.shape[:-1], prober.width_of(name))).clone()

    run = _survey_run(EVERY_LAYER, upstream)
    run.project = project
    with torch.no_grad():
        prober.run(run)

    calls = [call for call in run.calls if not CROSS_ATTENTION.search(call.name)]
    return [ModelLayer(upstream, prober, call) for call in calls]


def _survey_run(layer: str, upstream: Upstream) -> Run:
    """Return a run of the layer on a few tokens, with no past and no padding."""
    positions = survey_positions(upstream.family)
    grid = SURVEY_GRID if upstream.family.axis_count == 2 else None
    return Run(layer, positions, np.ones(positions.shape[1:], bool), grid)


@dataclass
class _Trace:
    """A run with gradients, which shows what the layer's result is made from."""

    run: Run
    projection_inputs: dict[str, Tensor] = field(default_factory=dict)
    # The leaves of the gradients' graph are each projection's result and each small weight.
    leaves: dict[str, Tensor] = field(default_factory=dict)

    def gradients_of(self, x: Tensor | None) -> dict[str, Tensor]:
        """Return the gradient of each leaf that `x` depends on, by the leaf's name."""
        if x is None or not x.requires_grad:
            return {}
        weighted = (x * noise(tuple(x.shape))).sum()
        leaves = list(self.leaves.values())
        gradients = torch.autograd.grad(weighted, leaves, retain_graph=True, allow_unused=True)
        by_name = zip(self.leaves, gradients, strict=True)
        return {name: gradient for name, gradient in by_name if gradient is not None}

    def expansions(self) -> list[str]:
        """Return the projections that the layer's result depends on, and that read another such."""
        used = self.gradients_of(self.run.result).keys() & self.projection_inputs.keys()
        return [name for name in used if self.gradients_of(self.projection_inputs[name]).keys() & used]


class ModelLayer:
    """One self-attention layer of a transformers model.

    Its methods raise NotRunError where the model's code does not run on probes.
    """

    def __init__(self, upstream: Upstream, prober: Prober, call: Call) -> None:
        self.name = call.name
        self.index = layer_index(call.name)
        self._upstream = upstream
        self._prober = prober
        self._call = call
        self._module = prober.modules[call.name]

    @cached_property
    def kind(self) -> Hashable:
        """A key that layers share if they have the same settings, and make the same q, k and v of noise."""
        call = self._call
        attributes = {name: value for name, value in vars(self._module).items() if "layer_idx" not in name}
        settings = attributes | call.settings
        plain_settings = [
            (name, value) for name, value in settings.items() if isinstance(value, SETTING_TYPES)
        ]
        weight_shapes = tuple((name, weight.shape) for name, weight in self._module.named_parameters())
        qkv_bytes = [tensor.detach().numpy().tobytes() for tensor in (call.query, call.key, call.value)]
        return type(self._module), call.mask_creator, tuple(plain_settings), weight_shapes, *qkv_bytes

    @cached_property
    def shape(self) -> LayerShape:
        """The projections, small weights and settings of the layer, as a run with gradients shows them."""
        with _running_model_code(), torch.enable_grad():
            trace = self._trace(expansions=())
            expansions = trace.expansions()
            if expansions:
                # Expansions get no probe of their own, so this trace reaches the projections before them.
                trace = self._trace(expansions)
            if trace.run.result is None:
                raise NotRunError("transformers' layer has no output projection")
            return self._shape_from(trace, expansions)

    def run(
        self,
        step: Step,
        positions: np.ndarray,
        probes: Probes,
        state: State,
        segments: np.ndarray | None = None,
    ) -> tuple[Answer, State]:
        """Run the layer for one step, and return its answer and the KV cache after that step.

        Args:
            step: Gives the sizes, and tells real tokens from padding.
            positions: `[axes, batch, tokens]`.
            probes: The results of the projections, and the values of the small weights.
            state: The KV cache before the step. It stays as it is.
            segments: For a tower, the number of the image or window that each patch attends within.

        Raises:
            NotRunError: The model's code does not run on these probes.
        """
        family = self._upstream.family
        takes_one_image = family.axis_count == 2 or family.driver in UNBATCHED
        if takes_one_image and step.size.batch > 1:
            answers = []
            for image in range(step.size.batch):
                answer, _ = self._run_batch(step, positions, probes, {}, slice(image, image + 1))
                answers.append(answer)
            return Answer.joined(answers), {}
        return self._run_batch(step, positions, probes, state, slice(None), segments)

    def _run_batch(
        self,
        step: Step,
        positions: np.ndarray,
        probes: Probes,
        state: State,
        batch: slice,
        segments: np.ndarray | None = None,
    ) -> tuple[Answer, State]:
        """Do the work of `run` for a slice of the batch."""
        shape = self.shape
        columns = {
            projection.name: torch.from_numpy(probes.columns[batch, :, projection.span])
            for projection in shape.projections
        }

        def project(name: str, x: Tensor) -> Tensor | None:
            if name not in columns:
                return None
            return columns[name].reshape(*x.shape[:-1], -1).clone()

        real_tokens = np.ones(positions.shape[1:], bool) if step.size.grid else step.real_tokens
        run = Run(
            layer=self.name,
            positions=positions[:, batch].copy(),
            real_tokens=real_tokens[batch],
            grid=step.size.grid,
            segments=segments,
            project=project,
            expansions=shape.expansions,
            output_projection=shape.output_projection,
            state=dict(state),
            rows=probes.rows,
            settings=probes.settings,
        )

        self._prober.cached_modules = self._owners(projection.name for projection in shape.projections)
        with _running_model_code(), torch.no_grad():
            for weight in shape.weights:
                self._set_weight(weight.name, torch.from_numpy(probes.weights[weight.name] - weight.offset))
            self._prober.run(run)
        return self._answer_from(run), run.state

    def _answer_from(self, run: Run) -> Answer:
        call = run.calls[-1]
        if run.result is None or run.attended is None or call.key.shape[2] != run.real_tokens.shape[1]:
            raise NotRunError("transformers' layer attends to other tokens than those of its own cache")
        result = run.result.reshape(*run.positions.shape[1:], -1).numpy()

        settings = call.settings | dict(run.settings)
        scale = settings.get("scaling") or self.shape.scale
        spread = scale * _typical_length(call.query) * _typical_length(call.key) / call.key.shape[-1] ** 0.5

        seen_keys = None
        if run.mask is not None:
            # The mask is added to the scores, and holds the lowest float for a key that is hidden.
            seen_keys = (run.mask[:, 0] > torch.finfo(run.mask.dtype).min / 2).numpy()
        return Answer(result, spread, call.value.numpy(), seen_keys)

    def _trace(self, expansions: Sequence[str]) -> _Trace:
        """Run the layer with a leaf for each small weight, and for each projection but the expansions."""
        prober = self._prober
        trace = _Trace(_survey_run(self.name, self._upstream))

        def project(name: str, x: Tensor) -> Tensor:
            generator = torch.Generator().manual_seed(len(trace.leaves))
            leaf = torch.randn(*x.shape[:-1], prober.width_of(name), generator=generator).requires_grad_()
            trace.projection_inputs[name] = x
            trace.leaves[name] = leaf
            return leaf.clone()

        for name, tensor in self._small_weights():
            trace.leaves[name] = torch.ones(tensor.shape, requires_grad=True)
            self._set_weight(name, trace.leaves[name])

        trace.run.project = project
        trace.run.expansions = expansions
        prober.cached_modules = ()
        prober.run(trace.run)
        return trace

    def _shape_from(self, trace: _Trace, expansions: Sequence[str]) -> LayerShape:
        call = trace.run.calls[-1]
        config = self._prober.driver.config
        result_gradients = trace.gradients_of(trace.run.result)
        operands = {Q: call.query, K: call.key, V: call.value}
        role_gradients = {role: trace.gradients_of(operand) for role, operand in operands.items()}

        projections = []
        start = 0
        for name in trace.projection_inputs:
            if name in result_gradients:
                projection = self._projection(name, start, result_gradients[name], role_gradients)
                projections.append(projection)
                start += projection.width

        weights = []
        for name in result_gradients:
            if name not in trace.projection_inputs:
                roles = frozenset(role for role, gradients in role_gradients.items() if name in gradients)
                weights.append(self._small_weight(name, roles))

        window = self._window(call)
        return LayerShape(
            tuple(projections),
            tuple(weights),
            heads=call.query.shape[1],
            head_dim=call.query.shape[3],
            expansions=tuple(expansions),
            output_projection=trace.run.output_projection,
            scale=call.settings.get("scaling") or call.query.shape[3] ** -0.5,
            softcap=call.settings.get("softcap"),
            is_causal="bidirectional" not in call.mask_creator and getattr(config, "is_causal", True),
            window=window,
            boundaries=self._boundaries(call, window),
        )

    def _projection(
        self, name: str, start: int, result_gradient: Tensor, role_gradients: Mapping[str, dict[str, Tensor]]
    ) -> ModelProjection:
        """Describe a projection, with the role that each of its columns serves in.

        Args:
            name: The projection's name in the model.
            start: Where its columns begin among those of all the layer's projections.
            result_gradient: The gradient of the layer's result with respect to those columns.
            role_gradients: For each of q, k and v, its gradient with respect to each leaf that it depends on.
        """
        serves_as = {}
        unassigned = _nonzero_columns(result_gradient)
        for role, gradients in role_gradients.items():
            if name in gradients:
                serves_as[role] = _nonzero_columns(gradients[name])
                unassigned = unassigned & ~serves_as[role]
        serves_as[OTHER] = unassigned
        columns = {role: start + np.flatnonzero(serves) for role, serves in serves_as.items() if serves.any()}

        span = slice(start, start + result_gradient.shape[-1])
        owners = self._owners([name])
        is_own = self.name in owners or not owners
        has_bias = getattr(self._prober.modules[name], "bias", None) is not None
        return ModelProjection(name, span, columns, is_own, has_bias)

    def _window(self, call: Call) -> int | None:
        """Return the size of the layer's sliding window, or None if its mask has none."""
        if "sliding" not in call.mask_creator:
            return None
        layer_window = call.settings.get("sliding_window") or getattr(self._module, "sliding_window", None)
        return getattr(self._prober.driver.config, "sliding_window", None) or layer_window

    def _boundaries(self, call: Call, window: int | None) -> tuple[int, ...]:
        """Return the sequence lengths past which the layer behaves in another way."""
        lengths = [value for name, value in vars(self._module).items() if LENGTH_SETTING.search(name)]
        if "chunked" in call.mask_creator:
            lengths.append(self._prober.driver.config.attention_chunk_size)
        return tuple(int(length) for length in (window, *lengths) if isinstance(length, int | float))

    def _small_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the name and tensor of each small weight in all the model's attention modules.

        Those of other layers count too, since layers may share their keys.
        """
        for module_name, module in self._prober.modules.items():
            # With the dot, an attention module counts as its own owner.
            is_in_attention = bool(self._owners([f"{module_name}."]))
            if not is_in_attention or isinstance(module, nn.Linear):
                continue
            for attribute, tensor in (module._parameters | module._buffers).items():
                if tensor is None:
                    continue
                name = f"{module_name}.{attribute}"
                # The skeleton fills each weight with one number. Buffers that are computed stay.
                is_filler = tensor.is_floating_point() and not any(tensor.stride())
                if is_filler or name in self._prober.replaced_weights:
                    yield name, tensor

    def _small_weight(self, name: str, roles: frozenset[str]) -> SmallWeight:
        """Describe a small weight. `roles` holds those of q, k and v that depend on it."""
        module_name, _, attribute = name.rpartition(".")
        module = self._prober.modules[module_name]
        shape = tuple(getattr(module, attribute).shape)
        is_norm = type(module).__name__.endswith("Norm")

        offset = 0.0
        if is_norm and attribute == "weight":
            offset = self._norm_offset(module_name, shape)
        is_known = is_norm or "sink" in attribute
        return SmallWeight(name, shape, roles or frozenset([OTHER]), offset, is_known)

    def _norm_offset(self, norm_name: str, shape: tuple[int, ...]) -> float:
        """Return what a norm adds to its weight. This sets the norm's parameters to zero.

        Some norms multiply by 1 + weight, and a file holds that sum. Any other then gives only zeros.
        """
        norm = self._prober.modules[norm_name]
        for attribute, parameter in norm._parameters.items():
            if parameter is not None:
                self._set_weight(f"{norm_name}.{attribute}", torch.zeros(parameter.shape))
        normalised = norm(noise((1, 1, *shape)))
        return 1.0 if normalised.any() else 0.0

    def _owners(self, member_names: Iterable[str]) -> set[str]:
        """Return the names of the attention modules that hold any of these members."""
        members = list(member_names)
        return {
            name
            for name in self._prober.attention_names
            if any(member.startswith(f"{name}.") for member in members)
        }

    def _set_weight(self, name: str, tensor: Tensor) -> None:
        """Put a tensor in the place of the parameter or buffer of that name."""
        module_name, _, attribute = name.rpartition(".")
        module = self._prober.modules[module_name]
        tensors: Any = module._parameters if attribute in module._parameters else module._buffers
        tensors[attribute] = tensor
        self._prober.replaced_weights.add(name)


def _nonzero_columns(gradient: Tensor) -> np.ndarray:
    """Tell, for each index of the last axis, whether the gradient is anything but zero there."""
    return (gradient != 0).flatten(0, -2).any(0).numpy()


def _typical_length(x: Tensor) -> float:
    """Return the root mean square of the lengths of the heads' vectors, over the last tokens."""
    return float(x[:, :, -SAMPLED_TOKENS:].square().sum(-1).mean().sqrt())
