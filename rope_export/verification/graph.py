"""Verify the bytes of one RoPE graph against its plan: the rules first, then the sweep."""

import hashlib
from collections.abc import Sequence
from importlib.metadata import version

import onnx
import onnx_ir as ir

from rope_export.core.dtypes import Interface
from rope_export.core.results import GraphResult, Report
from rope_export.core.sizes import Size
from rope_export.graphs.plan import Plan
from rope_export.rules.interface import interface_findings, opset_findings
from rope_export.runtimes.providers import Provider
from rope_export.verification.float64 import Float64Reference
from rope_export.verification.inspection import apply_rules
from rope_export.verification.loop import running
from rope_export.verification.reference import Reference
from rope_export.verification.rope_scenarios import feeder_of, sweep
from rope_export.verification.upstream import UpstreamReference

FLOAT_POSITIONS = (
    "Target {} has no integer lookups, so its positions are floats. Past the largest safe position, "
    "the graph "
    "is right only on a device that computes it in fp32."
)


def verify_graph(
    plan: Plan,
    content: bytes,
    provider: Provider,
    sizes: Sequence[Size] = (),
    vendors: Sequence[Provider] = (),
) -> Report:
    subject, proto = plan.subject(provider.name), onnx.load_from_string(content)
    graph, model = (
        GraphResult(subject, hashlib.sha256(content).hexdigest(), len(content)),
        ir.from_proto(proto),
    )
    graph.inputs, graph.outputs = describe(plan.inputs), describe(plan.outputs)
    graph.max_position = plan.max_position if plan.has_range else None
    report = Report(graphs=[graph], notes=[f"{plan.variant.label}: {note}" for note in plan.variant.notes])
    apply_rules(content, model, plan.target, subject, report)
    for found in (
        *interface_findings(model, plan.inputs, plan.outputs),
        *opset_findings(model, plan.target.opset),
    ):
        report.add_finding(subject, found)
    float64 = Float64Reference(plan, proto, provider.fp16_only, graph)
    references: list[Reference] = [float64]
    if plan.variant.upstream:
        references.append(UpstreamReference(plan, plan.variant.upstream, provider.fp16_only))
        report.notes.append(f"Models' RoPEs were also compared with transformers {version('transformers')}.")
    with running(content, model, provider, feeder_of(plan), subject, report, plan.packing) as runner:
        runner.run(sweep(plan, sizes), references)
    float64.finish()
    for vendor in vendors:
        reference = Float64Reference(plan, proto, vendor.fp16_only, GraphResult(subject), emulates=False)
        with running(
            content, model, vendor, feeder_of(plan), plan.subject(vendor.name), report, plan.packing
        ) as runner:
            runner.run(sweep(plan, sizes), [reference])
    if graph.safe_position is not None and plan.target.may_be_fp16:
        graph.safe_position = min(graph.safe_position, graph.fp16_safe_position or 0)
        report.notes.append(FLOAT_POSITIONS.format(plan.target.name))
    return report


def describe(interface: Interface) -> dict[str, str]:
    return {name: f"{dtype}[{', '.join(map(str, dims))}]" for name, (dtype, dims) in interface.items()}
