"""Finds the layers of a model that do the same with other weights, by watching one eager run.

Two layers are equal if they take the same path through their Python code, call the same operators with the
same numbers, and touch no tensor but their arguments, their own weights and their own part of the KV cache.
"""

import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves

from rope_export.backbones.spellings.mending import is_models_code

# An argument of one of these types counts by its value, and any other by its identity.
PLAIN = (int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
CACHED = ("keys", "values")


@dataclass(frozen=True)
class EqualLayer:
    """A layer that has equals."""

    # Layers with the same number are equal.
    kind: int
    # The index of the layer of the KV cache that it extends, if any.
    cache_index: int | None


def weights_of(layer: nn.Module) -> list[Tensor]:
    return [*layer.parameters(), *layer.buffers()]


def cache_layers(arguments: Any) -> list[Any]:
    """Return the layers of the transformers cache that is among a call's arguments, if there is one."""
    caches = [leaf for leaf in tree_leaves(arguments) if hasattr(leaf, "get_seq_length")]
    return list(getattr(caches[0], "layers", ())) if caches else []


def equal_layers(model: nn.Module, run: Callable[[], Any]) -> dict[str, EqualLayer]:
    """Return the layers that have equals, by their paths. `run` runs the model, and returns its outputs."""
    layers = dict(_stacked_layers(model))
    if not layers:
        return {}
    recorder = _Recorder()
    for path, layer in layers.items():
        layer.forward = partial(recorder.record, path, layer, layer.forward)
    with recorder, torch.no_grad():
        outputs = run()
    recorder.note_reads(tree_leaves(outputs))

    by_behaviour: dict[Hashable, list[str]] = {}
    for path, call in recorder.calls.items():
        if call.is_self_contained:
            by_behaviour.setdefault(tuple(call.events), []).append(path)
    groups = [paths for paths in by_behaviour.values() if len(paths) > 1]
    return {
        path: EqualLayer(kind, recorder.calls[path].cache_index)
        for kind, paths in enumerate(groups)
        for path in paths
    }


def _stacked_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the members of the outermost lists that hold several modules of one class."""
    children = dict(module.named_children())
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    is_stack = is_list and len({type(child) for child in children.values()}) == 1 and len(children) > 1
    for name, child in children.items():
        if is_stack and not isinstance(child, nn.ModuleList):
            yield f"{prefix}{name}", child
        else:
            yield from _stacked_layers(child, f"{prefix}{name}.")


@dataclass
class _Call:
    """What one layer did."""

    events: list[Hashable] = field(default_factory=list)
    # By the identity of each tensor that it may read: a name that an equal layer would give it too.
    names: dict[int, Hashable] = field(default_factory=dict)
    cache_index: int | None = None
    # The layers of the cache that it read.
    cache_reads: set[int] = field(default_factory=set)
    is_self_contained: bool = True


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[str, _Call] = {}
        self._current: _Call | None = None
        # By identity: the call that made each tensor which no other code should see.
        self._private: dict[int, _Call] = {}
        self._cache_indices: dict[int, int] = {}
        # An identity is only unique while its tensor lives.
        self._kept: list[Any] = []

    def record(
        self, path: str, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run a layer, and note what it does."""
        if self._current is not None or path in self.calls:
            # A layer that runs twice, or within another, is traced as it is.
            self.calls.setdefault(path, _Call()).is_self_contained = False
            return forward(*args, **kwargs)

        call = self.calls[path] = _Call()
        arguments, structure = tree_flatten((args, kwargs))
        self.note_reads(arguments)
        given = [leaf for leaf in (*arguments, *weights_of(layer)) if isinstance(leaf, Tensor)]
        for tensor in given:
            call.names.setdefault(id(tensor), len(call.names))
        call.events += [str(structure), self._described(call, (arguments, weights_of(layer)))]

        cache = cache_layers(arguments)
        pasts = [[getattr(part, name, None) for name in CACHED] for part in cache]
        self._name_pasts(call, pasts)
        versions = [tensor._version for tensor in given]
        result = self._watched(call, partial(forward, *args, **kwargs))

        presents = self._find_presents(call, cache, pasts)
        results, result_structure = tree_flatten(result)
        call.events += [str(result_structure), self._described(call, (results, presents))]
        for tensor in (*results, *presents):
            self._private.pop(id(tensor), None)
        # Whatever it did to its arguments, or to another layer's cache, would be lost in its copies.
        is_cache_whole = len(cache_layers(arguments)) == len(cache) and call.cache_reads <= {call.cache_index}
        is_unchanged = tree_flatten((args, kwargs))[1] == structure
        if not is_cache_whole or not is_unchanged or versions != [tensor._version for tensor in given]:
            call.is_self_contained = False
        return result

    def note_reads(self, values: list[Any]) -> None:
        """Note that code outside a layer, or in another, has read these."""
        for value in values:
            owner = self._private.get(id(value))
            if owner is not None and owner is not self._current:
                owner.is_self_contained = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        operands = tree_leaves((args, kwargs))
        self.note_reads(operands)
        if call := self._current:
            # A tensor that the code spells out, as in torch.tensor(0.5), first shows here.
            if func is torch.ops.aten.lift_fresh.default:
                call.events.append(str(result.tolist()))
            else:
                call.events.append((func, self._described(call, operands)))
            for tensor in tree_leaves(result):
                if isinstance(tensor, Tensor) and id(tensor) not in call.names:
                    call.names[id(tensor)] = len(call.names)
                    self._private[id(tensor)] = call
                    self._kept.append(tensor)
        return result

    def _name_pasts(self, call: _Call, pasts: list[list[Any]]) -> None:
        self._kept.append(pasts)
        self._cache_indices = {}
        for index, tensors in enumerate(pasts):
            for name, tensor in zip(CACHED, tensors, strict=True):
                if isinstance(tensor, Tensor):
                    call.names.setdefault(id(tensor), name)
                    self._cache_indices[id(tensor)] = index

    def _find_presents(self, call: _Call, cache: list[Any], pasts: list[list[Any]]) -> list[Tensor]:
        """Return the keys and values that the call put into the cache, and note where."""
        for index, (part, tensors) in enumerate(zip(cache, pasts, strict=True)):
            presents = [getattr(part, name, None) for name in CACHED]
            if any(present is not past for present, past in zip(presents, tensors, strict=True)):
                call.cache_reads.add(index)
                call.cache_index = index
        if call.cache_index is None:
            return []
        call.is_self_contained &= all(isinstance(past, Tensor) for past in pasts[call.cache_index])
        return [getattr(cache[call.cache_index], name) for name in CACHED]

    def _watched(self, call: _Call, forward: Callable[[], Any]) -> Any:
        """Run a layer, and note each instruction of the model's code that runs."""

        def trace(frame: FrameType, event: str, _: Any) -> Any:
            if event == "call":
                frame.f_trace_opcodes = True
                return trace if is_models_code(frame) else None
            call.events.append((frame.f_code, frame.f_lasti))
            return trace

        earlier = sys.gettrace()
        self._current = call
        sys.settrace(trace)
        try:
            return forward()
        finally:
            sys.settrace(earlier)
            self._current = None

    def _described(self, call: _Call, values: Any) -> Hashable:
        """Return a key for some values, which is equal where an equal layer has the same in their place."""
        keys: list[Hashable] = []
        for value in tree_leaves(values):
            self._kept.append(value)
            if isinstance(value, Tensor):
                call.is_self_contained &= id(value) in call.names
                if id(value) in self._cache_indices:
                    call.cache_reads.add(self._cache_indices[id(value)])
                keys.append((call.names.get(id(value)), tuple(value.shape), value.dtype))
            else:
                keys.append(repr(value) if isinstance(value, PLAIN) else id(value))
        return tuple(keys)
