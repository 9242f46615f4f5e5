"""A model's attention layers: what each one takes, and what it makes of probes."""

import copy
import re
from collections.abc import Hashable, Iterator, Sequence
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
from rope_export.sources.upstream.probing import Call, Prober, Run
from rope_export.sources.upstream.quiet import quiet_transformers
from rope_export.sources.upstream.skeleton import NoRotaryError, model_classes, noise
from rope_export.sources.variant import Upstream

# A layer with such a setting behaves in another way once a sequence is that long.
LENGTH_SETTING = re.compile(r"floor_scale|top_?k|keep_window_size|budget")
# These drivers take the positions of one image, with no batch.
UNBATCHED = ("video",)
PLAIN = (bool, int, float, str, type(None))


@contextmanager
def _model_code() -> Iterator[None]:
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
    with _model_code():
        has_halves = getattr(config, "is_encoder_decoder", False)
        for model_class in list(model_classes(type(config)))[:2] if has_halves else [None]:
            try:
                prober = Prober(DRIVERS[upstream.family.driver](config, model_class))
            except NoRotaryError:
                continue
            # Each half of such a model takes other inputs than token ids alone.
            prober.driver.runs_whole &= not has_halves
            run = _survey_run("", upstream)
            run.project = lambda name, x, prober=prober: noise((*x.shape[:-1], prober.width_of(name))).clone()  # type: ignore[misc]
            with torch.no_grad():
                prober.run(run)
            calls = [call for call in run.calls if not CROSS_ATTENTION.search(call.name)]
            stacks.append([ModelLayer(upstream, prober, call) for call in calls])
    return stacks


def _survey_run(layer: str, upstream: Upstream) -> Run:
    positions = survey_positions(upstream.family)
    grid = SURVEY_GRID if upstream.family.axis_count == 2 else None
    return Run(layer, positions, np.ones(positions.shape[1:], bool), grid)


@dataclass
class _Trace:
    """A run with gradients, which shows what the layer's result is made from."""

    run: Run
    # Each projection's input and result, and each small weight, by name.
    operands: dict[str, Tensor] = field(default_factory=dict)
    leaves: dict[str, Tensor] = field(default_factory=dict)

    def reached_from(self, x: Tensor | None) -> dict[str, Tensor]:
        """Return the gradient of each leaf that `x` depends on."""
        if x is None or not x.requires_grad:
            return {}
        weighted = (x * noise(tuple(x.shape))).sum()
        found = torch.autograd.grad(
            weighted, list(self.leaves.values()), retain_graph=True, allow_unused=True
        )
        return {name: tensor for name, tensor in zip(self.leaves, found, strict=True) if tensor is not None}


class ModelLayer:
    """Its methods raise NotRunError where the model's code does not run on probes."""

    def __init__(self, upstream: Upstream, prober: Prober, call: Call) -> None:
        self.name = call.name
        self.index = layer_index(call.name)
        self._upstream = upstream
        self._prober = prober
        self._call = call
        self._module = prober.modules[call.name]

    @cached_property
    def kind(self) -> Hashable:
        """Equal for layers that have the same settings, and made the same q, k and v of the same noise."""
        call = self._call
        own = {name: each for name, each in vars(self._module).items() if "layer_idx" not in name}
        settings = [(name, each) for name, each in (own | call.settings).items() if isinstance(each, PLAIN)]
        tensors = (tensor.detach().numpy().tobytes() for tensor in (call.query, call.key, call.value))
        weights = tuple((name, each.shape) for name, each in self._module.named_parameters())
        return type(self._module), call.mask_creator, tuple(settings), weights, *tensors

    @cached_property
    def shape(self) -> LayerShape:
        with _model_code(), torch.enable_grad():
            trace = self._trace(())
            direct = trace.reached_from(trace.run.result).keys() & trace.operands.keys()
            inputs = {name: trace.reached_from(trace.operands[name]).keys() for name in direct}
            expansions = [name for name in direct if inputs[name] & direct]
            trace = self._trace(expansions) if expansions else trace
            if trace.run.result is None:
                raise NotRunError("transformers' layer has no output projection")
            return self._shape_from(trace, expansions)

    def run(self, step: Step, positions: np.ndarray, probes: Probes, state: State) -> tuple[Answer, State]:
        """`positions` is `[axes, batch, tokens]`. `state` stays as it is."""
        family = self._upstream.family
        if (family.axis_count == 2 or family.driver in UNBATCHED) and step.size.batch > 1:
            rows = [slice(row, row + 1) for row in range(step.size.batch)]
            answers = [self._run_rows(step, positions, probes, {}, row)[0] for row in rows]
            return Answer.joined(answers), {}
        return self._run_rows(step, positions, probes, state, slice(None))

    def _run_rows(
        self, step: Step, positions: np.ndarray, probes: Probes, state: State, batch: slice
    ) -> tuple[Answer, State]:
        shape = self.shape
        prober = self._prober
        columns = {
            projection.name: torch.from_numpy(probes.columns[batch, :, projection.span])
            for projection in shape.projections
        }

        def project(name: str, x: Tensor) -> Tensor | None:
            return columns[name].reshape(*x.shape[:-1], -1).clone() if name in columns else None

        real_tokens = np.ones(positions.shape[1:], bool) if step.size.grid else step.real_tokens
        run = Run(self.name, positions[:, batch].copy(), real_tokens[batch], step.size.grid, project)
        run.expansions = shape.expansions
        run.output_projection = shape.output_projection
        run.state = dict(state)
        run.rows = probes.rows
        run.settings = probes.settings
        prober.cached = self._owners(projection.name for projection in shape.projections)
        with _model_code(), torch.no_grad():
            for weight in shape.weights:
                self._set(weight.name, torch.from_numpy(probes.weights[weight.name] - weight.offset))
            prober.run(run)
        call = run.calls[-1]
        if run.result is None or run.attended is None or call.key.shape[2] != run.real_tokens.shape[1]:
            raise NotRunError("transformers' layer attends to other tokens than those of its own cache")
        result = run.result.reshape(*run.positions.shape[1:], -1).numpy()
        scale = (call.settings | dict(probes.settings)).get("scaling") or shape.scale
        spread = scale * _length(call.query) * _length(call.key) / call.key.shape[-1] ** 0.5
        seen = None if run.mask is None else (run.mask[:, 0] > torch.finfo(run.mask.dtype).min / 2).numpy()
        return Answer(result, spread, call.value.numpy(), seen), run.state

    def _trace(self, expansions: Sequence[str]) -> _Trace:
        prober = self._prober
        trace = _Trace(_survey_run(self.name, self._upstream))

        def project(name: str, x: Tensor) -> Tensor:
            seeded = torch.Generator().manual_seed(len(trace.leaves))
            trace.operands[name] = x
            trace.leaves[name] = torch.randn(
                *x.shape[:-1], prober.width_of(name), generator=seeded
            ).requires_grad_()
            return trace.leaves[name].clone()

        for name, tensor in self._small_weights():
            trace.leaves[name] = torch.ones(tensor.shape, requires_grad=True)
            self._set(name, trace.leaves[name])
        trace.run.project = project
        trace.run.expansions = expansions
        prober.cached = ()
        prober.run(trace.run)
        return trace

    def _shape_from(self, trace: _Trace, expansions: Sequence[str]) -> LayerShape:
        call = trace.run.calls[-1]
        config = self._prober.driver.config
        used = trace.reached_from(trace.run.result)
        operands = {Q: call.query, K: call.key, V: call.value}
        reached = {role: trace.reached_from(tensor) for role, tensor in operands.items()}
        projections = []
        start = 0
        for name in (operand for operand in trace.operands if operand in used):
            columns = {role: _columns(found[name]) for role, found in reached.items() if name in found}
            columns[OTHER] = _columns(used[name]) & ~np.any(
                [False * _columns(used[name]), *columns.values()], axis=0
            )
            width = used[name].shape[-1]
            roles = {role: start + np.flatnonzero(array) for role, array in columns.items() if array.any()}
            is_own = self.name in self._owners([name]) or not self._owners([name])
            has_bias = getattr(self._prober.modules[name], "bias", None) is not None
            projections.append(ModelProjection(name, slice(start, start + width), roles, is_own, has_bias))
            start += width
        weights = [
            self._small_weight(name, frozenset(role for role in reached if name in reached[role]))
            for name in used
            if name not in trace.operands
        ]
        window = None
        if "sliding" in call.mask_creator:
            own = call.settings.get("sliding_window") or getattr(self._module, "sliding_window", None)
            window = getattr(config, "sliding_window", None) or own
        lengths = [each for name, each in vars(self._module).items() if LENGTH_SETTING.search(name)]
        if "chunked" in call.mask_creator:
            lengths.append(config.attention_chunk_size)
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
            boundaries=tuple(int(each) for each in (window, *lengths) if isinstance(each, int | float)),
        )

    def _small_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield those of every attention module up to this one, since layers may share their keys."""
        for name, module in self._prober.modules.items():
            if self._owners([f"{name}."]) and not isinstance(module, nn.Linear):
                for own, tensor in (module._parameters | module._buffers).items():
                    # The skeleton fills each weight with one number. Buffers that are computed stay.
                    is_filler = tensor is not None and tensor.is_floating_point() and not any(tensor.stride())
                    if tensor is not None and (is_filler or f"{name}.{own}" in self._prober.replaced):
                        yield f"{name}.{own}", tensor

    def _small_weight(self, name: str, roles: frozenset[str]) -> SmallWeight:
        owner, _, own = name.rpartition(".")
        module = self._prober.modules[owner]
        shape = tuple(getattr(module, own).shape)
        offset = 0.0
        is_norm = type(module).__name__.endswith("Norm")
        if is_norm and own == "weight":
            # Some norms multiply by 1 + weight, and a file holds that sum.
            for each, tensor in module._parameters.items():
                self._set(f"{owner}.{each}", torch.zeros(tensor.shape)) if tensor is not None else None
            offset = float(module(noise((1, 1, *shape))).any())
        return SmallWeight(
            name, shape, roles or frozenset([OTHER]), offset, is_known=is_norm or "sink" in own
        )

    def _owners(self, names: Any) -> set[str]:
        """Return the attention modules that hold these members."""
        members = list(names)
        return {
            name for name in self._prober.attention_names if any(m.startswith(f"{name}.") for m in members)
        }

    def _set(self, name: str, tensor: Tensor) -> None:
        owner, _, own = name.rpartition(".")
        module = self._prober.modules[owner]
        tensors: Any = module._parameters if own in module._parameters else module._buffers
        tensors[own] = tensor
        self._prober.replaced.add(name)


def _columns(gradient: Tensor) -> np.ndarray:
    return (gradient != 0).flatten(0, -2).any(0).numpy()


def _length(x: Tensor) -> float:
    """Return the typical length of a head's vector. A sample of the tokens is enough."""
    return float(x[:, :, -256:].square().sum(-1).mean().sqrt())
