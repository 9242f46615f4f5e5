"""One graph to build and verify. torch is imported only here, so bad input is refused without that wait."""

from collections.abc import Iterable
from dataclasses import dataclass

from rope_export.core.dtypes import parse_dtype
from rope_export.core.errors import RequestError, UnsupportedError, choose, root_cause
from rope_export.core.position_range import PositionRange, RangeOrigin
from rope_export.core.sizes import Size
from rope_export.core.targets import Target
from rope_export.graphs.plan import GraphKind, Plan, require_expressible
from rope_export.request.gate import Gate
from rope_export.request.options import ExportOptions
from rope_export.request.sizes import FixedSizes
from rope_export.sources.resolve import load, only_one
from rope_export.sources.variant import Variant
from rope_export.verdict import codes
from rope_export.verdict.findings import finding, with_stack
from rope_export.verdict.observations import Observations
from rope_export.verdict.outcomes import BUILT, Failed, Passed
from rope_export.verdict.results import Report, Subject


def parse_graph(name: str) -> GraphKind:
    return "apply" if choose("graph", name, ("apply", "tables")) == "apply" else "tables"


def max_position_for(variant: Variant, target: Target, asked: int | None, sizes: Iterable[Size] = ()) -> int:
    """Return the last position of a graph that must take these sizes."""
    longest = max((size.longest_side for size in sizes), default=0)
    return PositionRange.to_build(variant.rope, target, asked, at_least=longest).last


@dataclass(frozen=True)
class GraphJob:
    plan: Plan
    gate: Gate
    sizes: tuple[Size, ...] = ()

    def __post_init__(self) -> None:
        plan = self.plan
        provider = self.gate.provider
        if plan.dtype.name not in provider.dtypes:
            raise UnsupportedError(
                f"Provider {provider.name} has no {plan.dtype.name}.",
                f"Use --dtype {' or '.join(provider.dtypes)}.",
            )
        if provider.static and not plan.fixed:
            raise RequestError(
                f"Provider {provider.name} runs fixed sizes only.", "Add --grid HxW or --length N."
            )
        if plan.has_range:
            require_expressible(plan.rope, plan.target, plan.max_position, provider.fp16_only)
        for size in (plan.fixed,) if plan.fixed else self.sizes:
            (plan.packing.fitted(size) if plan.packing else size).require_room(plan.rope.layout.head_dim)
            if plan.has_range and size.longest_side > plan.max_position + 1:
                raise RequestError(
                    f"{size} goes past the graph's last position, {plan.max_position}.",
                    "Raise --max-position, or ask for a smaller size.",
                )

    @property
    def subject(self) -> Subject:
        return self.plan.subject(self.gate.provider.name)

    def build_and_verify(self) -> tuple[bytes, Report]:
        import torch

        from rope_export.graphs.build import build

        try:
            content = build(self.plan)
        except torch.onnx.OnnxExporterError as error:
            found = with_stack(finding(codes.EXPORT_FAILED, root_cause(error)), error)
            return b"", self._judge(Observations(outcomes=[Failed(BUILT, found)]))
        return content, self.verify_bytes(content)

    def verify_bytes(self, content: bytes) -> Report:
        from rope_export.verification.file_range import stops_early
        from rope_export.verification.rope_graphs.evidence import examine_graph

        observed = examine_graph(self.plan, content, self.gate.provider, self.sizes, self.gate.vendors)
        observed.outcomes.append(Passed(BUILT))
        last = self.plan.max_position
        wanted = self.plan.variant.position_range(self.gate.max_position)
        if wanted.origin is RangeOrigin.CONTEXT and self.plan.has_range and last < wanted.last:
            observed.warnings.append(stops_early(last, wanted))
        return self._judge(observed)

    def _judge(self, observed: Observations) -> Report:
        return self.gate.judge("verify", observed, self.subject, self.gate.vendors)

    def verify(self) -> Report:
        return self.build_and_verify()[1]


def plan_export(options: ExportOptions) -> GraphJob:
    """Load the source, and return the job for its one RoPE. Raises RequestError if the request is bad."""
    kind = parse_graph(options.graph)
    dtype = parse_dtype(options.dtype)
    gate = Gate.of(options)
    sizes = FixedSizes.of(options)
    variant = only_one(load(options.source, part=options.part, layer_type=options.layer_type))
    fixed = sizes.fixed_size(variant, kind)
    last = max_position_for(variant, gate.target, gate.max_position, [fixed] if fixed else [])
    return GraphJob(Plan(variant, gate.target, kind, dtype, last, fixed, sizes.packing(variant)), gate)
