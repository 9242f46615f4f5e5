"""Verifies the bytes of one RoPE graph against its plan: the rules first, then the sweep.

The *sweep* is the list of sizes and positions at which the graph is run.
"""

import hashlib
from collections.abc import Sequence
from importlib.metadata import version

import onnx
import onnx_ir as ir

from rope_export.core.dtypes import Interface
from rope_export.core.sizes import Size
from rope_export.graphs.plan import Plan
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.rules.interface import interface_findings, opset_findings
from rope_export.runtimes.providers import Provider
from rope_export.verdict.observations import Observations
from rope_export.verdict.outcomes import OUTPUTS, ROPE, RULES, RUNS, on_provider
from rope_export.verdict.results import GraphResult
from rope_export.verification.inspection import apply_rules
from rope_export.verification.rope_graphs.float64_reference import Float64Reference
from rope_export.verification.rope_graphs.transformers_reference import UpstreamReference
from rope_export.verification.running.reference import Reference
from rope_export.verification.running.runner import running
from rope_export.verification.scenarios.rope_graphs import feeder_of, sweep


def examine_graph(
    plan: Plan,
    content: bytes,
    provider: Provider,
    sizes: Sequence[Size] = (),
    vendors: Sequence[Provider] = (),
) -> Observations:
    """Apply the rules to a graph, and compare its outputs with float64, eager PyTorch and transformers.

    Args:
        plan: What the graph should be.
        content: The bytes of its ONNX file.
        provider: What runs it for the main comparison.
        sizes: Sizes that the user wants in the sweep.
        vendors: Other providers, on each of which the sweep is run again.
    """
    subject = plan.subject(provider.name)
    model = ir.from_proto(onnx.load_from_string(content))
    file = OnnxFile(model, content=content).fed_by(feeder_of(plan))
    graph = GraphResult(subject, hashlib.sha256(content).hexdigest(), len(content))
    graph.inputs = _describe(plan.inputs)
    graph.outputs = _describe(plan.outputs)
    graph.max_position = plan.max_position if plan.has_range else None

    observed = Observations(
        graphs=[graph], notes=[f"{plan.variant.label}: {note}" for note in plan.variant.notes]
    )
    observed.extend(apply_rules(file, plan.target, subject))
    observed.add_findings(RULES, interface_findings(model, plan.inputs, plan.outputs))
    observed.add_findings(RULES, opset_findings(model, plan.target.opset))

    float64 = Float64Reference(plan, content, provider.fp16_only, graph)
    references: list[Reference] = [float64]
    if plan.variant.upstream:
        references.append(UpstreamReference(plan, plan.variant.upstream, provider.fp16_only))
        observed.notes.append(
            f"Models' RoPEs were also compared with transformers {version('transformers')}."
        )
    with running(file, provider, subject, plan.packing) as runner:
        runner.run(sweep(plan, sizes), references)
    observed.extend(runner.observed(RUNS, [OUTPUTS, ROPE]))
    float64.finish()

    for vendor in vendors:
        reference = Float64Reference(plan, content, vendor.fp16_only, GraphResult(subject), emulates=False)
        with running(file, vendor, plan.subject(vendor.name), plan.packing) as runner:
            runner.run(sweep(plan, sizes), [reference])
        observed.extend(runner.observed(on_provider(vendor.name)))
    return observed


def _describe(interface: Interface) -> dict[str, str]:
    """Return each tensor's type and shape as text, such as `int64[batch, tokens]`."""
    return {name: f"{dtype}[{', '.join(map(str, dims))}]" for name, (dtype, dims) in interface.items()}
