"""Finds the layers of a model that do the same with other weights, by watching an eager run.

Two layers are equal if they take the same path through their Python code, call the same operators with the
same numbers, and read no tensor but their arguments, their own weights and their own part of the KV cache.
A second run, in which they only return what they did in the first, shows that they have no other effect.

One run shows one size. What a layer does at other sizes is the concern of `repeating.py`, which copies none
that compares or divides a size.
"""

import re
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from rope_export.backbones.spellings.mending import is_models_code
from rope_export.system.garbage_collector import collector_paused

# An argument of one of these types counts by its value, and any other by its identity.
PLAIN = (int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
# The attributes in which a layer of transformers' cache keeps its tensors.
CACHED = ("keys", "values")
INDEX_NAME = re.compile(r"idx|index|_id$|layer_num(ber)?$")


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


def cached_tensors(cache_layer: Any) -> list[Any]:
    return [getattr(cache_layer, name, None) for name in CACHED]


def set_cached_tensors(cache_layer: Any, tensors: Sequence[Tensor]) -> None:
    for name, tensor in zip(CACHED, tensors, strict=False):
        setattr(cache_layer, name, tensor)


def equal_layers(new_model: Callable[[], nn.Module], inputs: Sequence[Tensor]) -> dict[str, EqualLayer]:
    """Return the layers that have equals, by their paths.

    Args:
        new_model: Returns a copy of the model that has not run, and may be changed.
        inputs: Its arguments.

    Raises:
        Exception: Whatever the model raises, as it may in the second run.
    """
    model = new_model()
    layers = dict(_stacked_layers(model))
    if not layers:
        return {}
    recorder = _Recorder()
    for path, layer in layers.items():
        layer.forward = partial(recorder.record, path, layer, layer.forward)
    # The collector would run other code in the middle of a layer.
    with collector_paused(), recorder, _SliceWatcher(recorder.note_slices):
        expected = _outputs(model, inputs)

    by_behaviour: dict[Hashable, list[str]] = {}
    for path, call in recorder.calls.items():
        if call.is_self_contained:
            by_behaviour.setdefault(tuple(call.events), []).append(path)
    groups = [paths for paths in by_behaviour.values() if len(paths) > 1]
    equal = {
        path: EqualLayer(kind, recorder.calls[path].cache_index)
        for kind, paths in enumerate(groups)
        for path in paths
    }

    model = new_model()
    for path in equal:
        model.get_submodule(path).forward = recorder.calls[path].replay
    pairs = zip(_outputs(model, inputs), expected, strict=True)
    return equal if all(torch.equal(actual, wanted) for actual, wanted in pairs) else {}


def _outputs(model: nn.Module, inputs: Sequence[Tensor]) -> list[Tensor]:
    with torch.no_grad():
        return tree_leaves(model(*_copied(inputs)))


def _copied(values: Any) -> Any:
    """Return the values with copies of their tensors, since a model may change those in place."""
    return tree_map_only(Tensor, Tensor.clone, values)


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


def _settings(layer: nn.Module) -> list[int]:
    """Return the whole numbers that a layer holds, apart from its own index. A window is one."""
    attributes = (item for module in layer.modules() for item in vars(module).items())
    return [value for name, value in attributes if type(value) is int and not INDEX_NAME.search(name)]


class _SliceWatcher(TorchFunctionMode):
    """Reports the bounds of each slice as written. The operator gets them cut to the tensor's size."""

    def __init__(self, report: Callable[[list[Any]], None]) -> None:
        super().__init__()
        self._report = report

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for part in tree_leaves(args):
            if isinstance(part, slice):
                self._report([part.start, part.stop, part.step])
        return func(*args, **kwargs or {})


@dataclass
class _Call:
    """What one layer did."""

    # Its instructions and its operators, in terms that an equal layer shares.
    events: list[Hashable] = field(default_factory=list)
    # For each tensor that it may read, by its identity: a name that an equal layer would give it too.
    names: dict[int, Hashable] = field(default_factory=dict)
    # For each tensor of the cache, by its identity: the index of its layer there.
    cache_indices: dict[int, int] = field(default_factory=dict)
    # The layers of the cache that it read or wrote, and the last that it wrote.
    cache_uses: set[int] = field(default_factory=set)
    cache_index: int | None = None
    is_self_contained: bool = True
    result: Any = None
    presents: Sequence[Tensor] = ()
    # An identity is only unique while its tensor lives.
    kept_alive: list[Any] = field(default_factory=list)

    def name(self, tensors: Sequence[Any]) -> None:
        """Number the tensors among these that are new to it."""
        self.kept_alive += tensors
        for tensor in tensors:
            if isinstance(tensor, Tensor):
                self.names.setdefault(id(tensor), len(self.names))

    def name_cache(self, pasts: Sequence[Sequence[Any]]) -> None:
        self.kept_alive += pasts
        for index, tensors in enumerate(pasts):
            for name, tensor in zip(CACHED, tensors, strict=True):
                self.names.setdefault(id(tensor), name)
                self.cache_indices[id(tensor)] = index

    def note(self, what: Hashable, values: Any) -> None:
        """Add an event that reads these values."""
        leaves, structure = tree_flatten(values)
        self.events.append((what, str(structure), tuple(map(self._key, leaves))))

    def _key(self, value: Any) -> Hashable:
        self.kept_alive.append(value)
        if not isinstance(value, Tensor):
            return repr(value) if isinstance(value, PLAIN) else id(value)
        self.is_self_contained &= id(value) in self.names
        if id(value) in self.cache_indices:
            self.cache_uses.add(self.cache_indices[id(value)])
        return self.names.get(id(value)), tuple(value.shape), value.dtype

    def replay(self, *args: Any, **kwargs: Any) -> Any:
        """Stand in for the layer's `forward`: give its result and its presents, and do nothing else."""
        if self.cache_index is not None:
            set_cached_tensors(cache_layers((args, kwargs))[self.cache_index], self.presents)
        return self.result


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[str, _Call] = {}
        self._current: _Call | None = None

    def record(
        self, path: str, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run a layer, and note what it does."""
        if self._current is not None or path in self.calls:
            # A layer that runs twice, or within another, is traced as it is.
            self.calls.setdefault(path, _Call()).is_self_contained = False
            return forward(*args, **kwargs)

        call = self.calls[path] = _Call()
        given = args, kwargs, weights_of(layer)
        call.name(tree_leaves(given))
        call.note("called", (given, _settings(layer)))
        cache = cache_layers((args, kwargs))
        pasts = [cached_tensors(cache_layer) for cache_layer in cache]
        call.name_cache(pasts)

        result = self._watched(call, partial(forward, *args, **kwargs))

        presents = []
        for index, cache_layer in enumerate(cache):
            if any(
                new is not old for new, old in zip(cached_tensors(cache_layer), pasts[index], strict=True)
            ):
                call.cache_index = index
                call.cache_uses.add(index)
                presents = cached_tensors(cache_layer)
        call.note("returned", (result, presents))
        call.is_self_contained &= call.cache_uses <= {call.cache_index}
        call.result, call.presents = _copied((result, presents))
        return result

    def note_slices(self, bounds: list[Any]) -> None:
        if self._current:
            self._current.note("sliced", bounds)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if call := self._current:
            # A tensor that the code spells out, as in torch.tensor(0.5), first shows as this one's argument.
            is_spelt_out = func is torch.ops.aten.lift_fresh.default
            call.note(func, result.tolist() if is_spelt_out else (args, kwargs))
            call.name(tree_leaves(result))
        return result

    def _watched(self, call: _Call, forward: Callable[[], Any]) -> Any:
        """Run a layer, and note each instruction of the model's code that runs."""

        def trace(frame: FrameType, event: str, _: Any) -> Any:
            if event == "call":
                # These choose by a size, and leave no trace of the other choice.
                if (
                    frame.f_code.co_name in ("sym_min", "sym_max")
                    and frame.f_back
                    and is_models_code(frame.f_back)
                ):
                    call.is_self_contained = False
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
