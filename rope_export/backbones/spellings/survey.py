"""Watches an eager run, to learn which code a trace of the model will have to mend."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from rope_export.backbones.calling import call, spare_copy, tensors_for
from rope_export.backbones.spellings.mending import Spellings, is_models_code
from rope_export.core.dtypes import Arrays
from rope_export.graphs.quiet import quiet_exporter

Watch = Callable[[FrameType, str, Any], None]


def spellings_of(model: nn.Module, arrays: Arrays) -> Spellings:
    """Run a copy of the model on `arrays`, and note the code that ran. Raises whatever the model does."""
    spellings = Spellings()
    seen: set[CodeType] = set()
    spare = spare_copy(model)
    run_watched(spare, arrays, lambda frame, *_: spellings.note(frame, seen))
    spellings.functions = {code.co_name for code in seen}
    spellings.counters = _changed_counters(model, spare)
    return spellings


def _changed_counters(model: nn.Module, used_copy: nn.Module) -> dict[tuple[str, str], int | None]:
    """Return the earlier value of each whole number that a run changed, by module path and attribute.

    Such a number is the length of a table that the module has cached.
    """
    counters = {}
    for (path, before), after in zip(model.named_modules(), used_copy.modules(), strict=False):
        for name, old in vars(before).items():
            new = vars(after).get(name)
            if (old is None or type(old) is int) and type(new) is int and new != old:
                counters[path, name] = old
    return counters


def run_watched(model: nn.Module, arrays: Arrays, watch: Watch) -> None:
    """Run the model, and give `watch` each "call" and "return" in its own code, as `sys.setprofile` would."""

    def profile(frame: FrameType, event: str, value: Any) -> None:
        if event in ("call", "return") and is_models_code(frame):
            watch(frame, event, value)

    earlier = sys.getprofile()
    with quiet_exporter(), torch.no_grad():
        sys.setprofile(profile)
        try:
            call(model, tensors_for(model, arrays))
        finally:
            sys.setprofile(earlier)
