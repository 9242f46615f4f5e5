"""The options of `backbone`, checked before torch is imported or a model is loaded."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from rope_export.core.dtypes import DType, parse_dtype
from rope_export.core.errors import RequestError, UnsupportedError
from rope_export.request.gate import Gate
from rope_export.request.options import BackboneOptions
from rope_export.request.sizes import FixedSizes


@dataclass(frozen=True)
class BackboneRequest:
    options: BackboneOptions
    gate: Gate
    dtype: DType
    sizes: FixedSizes

    @classmethod
    def of(cls, options: BackboneOptions) -> Self:
        """Parse the options. Raises RequestError if they do not go together."""
        gate = Gate.of(options)
        if gate.target.group_query:
            options = replace(options, cache=True)
        request = cls(options, gate, parse_dtype(options.dtype), FixedSizes.of(options))
        request._require_consistent()
        return request

    @property
    def output(self) -> Path | None:
        return None if self.options.output is None else Path(self.options.output)

    def _require_consistent(self) -> None:
        gate = self.gate
        sizes = self.sizes
        has_cache = self.options.cache
        where = f"Target {gate.target.name} on {gate.provider.name}"
        if not gate.has_dtype(self.dtype):
            raise UnsupportedError(f"{where} has no {self.dtype.name}.", "Use fp32 or fp16.")
        if gate.static and sizes.model_size() is None and (has_cache or not self.options.inputs):
            raise RequestError(
                f"{where} takes fixed sizes only.",
                "Add --length N and --past N." if has_cache else "Add --grid or --length.",
            )
        if gate.target.group_query and (sizes.past or sizes.model_size()):
            raise RequestError(
                f"Target {gate.target.name} takes no fixed sizes.", "Leave out --length, --past and --batch."
            )
        if sizes.past and not has_cache:
            raise RequestError("--past is the length of a decoder's cache.", "Add --cache.")
        if has_cache and sizes.length and not sizes.past:
            raise RequestError(
                "With its past fixed at 0, a decoder could not generate.",
                "Add --past N: the most tokens that come before a step.",
            )
