"""Makes the graphs to time for one piece of work, which are its *contenders*.

Each export is checked first, since a wrong graph's speed means nothing.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import onnxslim
import torch

from rope_export.benchmark.stock import Stock, candidates, stock_inputs
from rope_export.core.dtypes import FP32, Arrays
from rope_export.core.errors import RunError, root_cause
from rope_export.core.packing import Packing
from rope_export.core.scenarios import Step
from rope_export.graphs.build import plan_arguments
from rope_export.graphs.module import to_torch
from rope_export.graphs.plan import Plan
from rope_export.graphs.tracing import export_arguments, trace
from rope_export.runtimes.ort import CpuSession
from rope_export.sources.upstream.quiet import quiet_transformers
from rope_export.verdict.results import COPY_NAME
from rope_export.verification.rope_graphs.expected import expected_at_step
from rope_export.verification.scenarios.rope_graphs import feeder_of

STOCK = "stock"
STOCK_23 = "stock, opset 23"
SLIMMED = "stock, then onnxslim"
KERNEL = "RotaryEmbedding alone"
COPY = COPY_NAME
# This only tells the same RoPE from another. Upstream's fp32 angles are not held to our budget.
SAME_WORK_WITHIN = 0.1
MAX_CAUSE_CHARACTERS = 120


@dataclass(frozen=True)
class Contender:
    """A graph to time, with its inputs. One that cannot be timed has no content."""

    name: str
    content: bytes = b""
    feeds: Arrays | None = None
    # What it was made from, or why it cannot be timed.
    remark: str = ""


class Rivals:
    """Makes the contenders that a plan's graph is timed against, at one step."""

    def __init__(self, plan: Plan, step: Step) -> None:
        self._plan = plan
        self.feeds = feeder_of(plan).feeds(step)
        self._expected = expected_at_step(plan, self.feeds, step)
        self._inputs = stock_inputs({name: to_torch(array) for name, array in self.feeds.items()})

    def stock_exports(self) -> Iterator[Contender]:
        """Yield upstream's code as exported by default, at opset 23, and after onnxslim."""
        with quiet_transformers("bench"):
            stock = self._matching_stock()
            if stock is None:
                yield Contender(STOCK, remark="no upstream code for this layout is known here")
                return
            default = self._exported(STOCK, stock, opset=None)
            yield default
            yield self._exported(STOCK_23, stock, opset=23)
        if default.content:
            slimmed = onnxslim.slim(onnx.load_from_string(default.content)).SerializeToString()
            yield self._checked(replace(default, name=SLIMMED, content=slimmed, remark=""))

    def kernel(self, packing: Packing | None = None) -> Contender:
        """Return the fused operator on tables that cost nothing, which no fused graph can beat."""
        layout = self._plan.rope.layout
        attributes = f"interleaved={int(layout.pairing == 'adjacent')}, rotary_embedding_dim={layout.width}"
        feeds = {name: self.feeds[name] for name in "qk"}
        operations = {
            name: f"RotaryEmbedding<{attributes}, num_heads={array.shape[1]}>({name}, cos, sin)"
            for name, array in feeds.items()
        }

        label = KERNEL
        if packing:
            label = f"{KERNEL}, packed"
            feeds = packing.packed(feeds)
        # Only the tables' shape matters to the time, so a slice of q serves.
        table = self.feeds["q"][:, 0, :, : layout.pairs]
        feeds = feeds | {"cos": table.copy(), "sin": table.copy()}
        return self._bare(label, operations, feeds, "the floor for fused")

    def copy(self) -> Contender:
        """Return a graph that only copies q and k, which no graph can beat."""
        feeds = {name: self.feeds[name] for name in "qk"}
        return self._bare(COPY, {name: f"Identity({name})" for name in feeds}, feeds, "the floor")

    def _bare(self, label: str, operations: dict[str, str], feeds: Arrays, remark: str) -> Contender:
        """Return a graph of one node each for q and k, from those nodes in ONNX's text format."""
        element_type = "float" if self._plan.dtype == FP32 else "float16"
        inputs = ", ".join(f"{element_type}{list(array.shape)} {name}" for name, array in feeds.items())
        outputs = ", ".join(f"{element_type}{list(feeds[name].shape)} {name}_rot" for name in "qk")
        body = " ".join(f"{name}_rot = {operation}" for name, operation in operations.items())
        text = f'<ir_version: 11, opset_import: ["": 23]> bare ({inputs}) => ({outputs}) {{ {body} }}'
        return Contender(label, onnx.parser.parse_model(text).SerializeToString(), feeds, remark)

    def _matching_stock(self) -> Stock | None:
        """Return the first of upstream's candidates that computes this RoPE."""
        for stock in candidates(self._plan.variant):
            if self._does_the_work(stock):
                return stock
        return None

    def _agrees(self, outputs: list[np.ndarray]) -> bool:
        return all(
            actual.shape == expected.shape and np.abs(actual - expected).max() <= SAME_WORK_WITHIN
            for actual, expected in zip(outputs, self._expected.values(), strict=True)
        )

    def _does_the_work(self, stock: Stock) -> bool:
        try:
            return self._agrees([output.numpy() for output in stock.module(*self._inputs.values())])
        except RuntimeError:
            # This code cannot take these shapes.
            return False

    def _exported(self, label: str, stock: Stock, opset: int | None) -> Contender:
        """Export upstream's code, and check the result. An opset of None is the exporter's default."""
        arguments = self._export_arguments(opset)
        try:
            content = ir.to_proto(trace(stock.module, arguments)).SerializeToString()
        except torch.onnx.OnnxExporterError as error:
            return Contender(label, remark=f"does not export: {root_cause(error)[:MAX_CAUSE_CHARACTERS]}")

        feeds = {name: tensor.numpy() for name, tensor in self._inputs.items()}
        remark = stock.origin if opset is None else ""
        return self._checked(Contender(label, content, feeds, remark))

    def _export_arguments(self, opset: int | None) -> dict[str, Any]:
        """Return the arguments of an export with dynamic sizes, like those of the plan's own graph."""
        plan = self._plan
        plan_examples = dict(zip(plan.inputs, plan_arguments(plan)["args"], strict=True))
        examples = stock_inputs(plan_examples)
        if plan.variant.spec["kind"] == "tarflow":
            # TarFlow's code takes no prefix tokens.
            patches = examples["image"].numel()
            for name in "qk":
                examples[name] = examples[name][:, :, :patches].contiguous()

        input_dims = {name: dims for name, (_, dims) in plan.inputs.items()}
        input_dims["image"] = (1, 1, "h", "w")
        arguments = export_arguments(examples, input_dims, list(plan.outputs), opset=0)
        arguments["opset_version"] = opset
        return arguments

    def _checked(self, contender: Contender) -> Contender:
        """Return the contender if it runs and is right, or else one that only says what went wrong."""
        assert contender.feeds is not None
        try:
            agrees = self._agrees(list(CpuSession(contender.content).run(contender.feeds).values()))
        except RunError as error:
            return Contender(contender.name, remark=f"does not run: {str(error)[:MAX_CAUSE_CHARACTERS]}")
        return contender if agrees else Contender(contender.name, remark="gives wrong numbers")
