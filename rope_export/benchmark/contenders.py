"""The graphs to time for one piece of work. Each is checked first: a wrong graph's speed means nothing."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import onnxslim
import torch

from rope_export.benchmark.stock import Stock, candidates, stock_inputs
from rope_export.core.dtypes import FP32, Arrays
from rope_export.core.errors import RunError, root_cause
from rope_export.core.float64 import angles_of
from rope_export.core.packing import Packing
from rope_export.core.scenarios import Step
from rope_export.graphs.build import plan_arguments
from rope_export.graphs.module import to_torch
from rope_export.graphs.plan import Plan
from rope_export.graphs.tracing import export_arguments, trace
from rope_export.runtimes.ort import CpuSession
from rope_export.sources.upstream.quiet import quiet_transformers
from rope_export.verification.rope_graphs.expected import coordinates, expected_outputs
from rope_export.verification.scenarios.rope_graphs import feeder_of

STOCK = "stock"
STOCK_23 = "stock, opset 23"
SLIMMED = "stock, then onnxslim"
KERNEL = "RotaryEmbedding alone"
COPY = "copy of q and k"
# Only to tell the same RoPE from another; upstream's fp32 angles are not held to our budget.
SAME_WORK_WITHIN = 0.1


@dataclass(frozen=True)
class Contender:
    name: str
    content: bytes = b""
    feeds: Arrays | None = None
    # What it was made from, or why it cannot be timed.
    remark: str = ""


class Rivals:
    def __init__(self, plan: Plan, step: Step) -> None:
        self._plan = plan
        self.feeds = feeder_of(plan).feeds(step)
        angles = angles_of(plan.rope, coordinates(plan.rope, step), step.length)
        self._expected = expected_outputs(plan, self.feeds, angles, slice(None))
        self._inputs = stock_inputs({name: to_torch(array) for name, array in self.feeds.items()})

    def stock_exports(self) -> Iterator[Contender]:
        with quiet_transformers("bench"):
            stock = next(filter(self._does_the_work, candidates(self._plan.variant)), None)
            if stock is None:
                yield Contender(STOCK, remark="no upstream code for this layout is known here")
                return
            default = self._exported(STOCK, stock, None)
            yield default
            yield self._exported(STOCK_23, stock, 23)
        if default.content:
            slimmed = onnxslim.slim(onnx.load_from_string(default.content)).SerializeToString()
            yield self._checked(replace(default, name=SLIMMED, content=slimmed, remark=""))

    def kernel(self, packing: Packing | None = None) -> Contender:
        """The fused operator on tables that cost nothing, which no fused graph can beat."""
        layout = self._plan.rope.layout
        table = self.feeds["q"][:, 0, :, : self._plan.rope.layout.pairs]
        attributes = f"interleaved={int(layout.pairing == 'adjacent')}, rotary_embedding_dim={layout.width}"
        feeds = {name: self.feeds[name] for name in "qk"}
        operations = {
            name: f"RotaryEmbedding<{attributes}, num_heads={x.shape[1]}>({name}, cos, sin)"
            for name, x in feeds.items()
        }
        feeds = (packing.packed(feeds) if packing else feeds) | {"cos": table.copy(), "sin": table.copy()}
        return self._bare(
            f"{KERNEL}, packed" if packing else KERNEL, operations, feeds, "the floor for fused"
        )

    def copy(self) -> Contender:
        feeds = {name: self.feeds[name] for name in "qk"}
        return self._bare(COPY, {name: f"Identity({name})" for name in feeds}, feeds, "the floor")

    def _bare(self, name: str, operations: dict[str, str], feeds: Arrays, remark: str) -> Contender:
        number = "float" if self._plan.dtype == FP32 else "float16"
        inputs = ", ".join(f"{number}{list(array.shape)} {name}" for name, array in feeds.items())
        outputs = ", ".join(f"{number}{list(feeds[name].shape)} {name}_rot" for name in "qk")
        body = " ".join(f"{name}_rot = {operation}" for name, operation in operations.items())
        text = f'<ir_version: 11, opset_import: ["": 23]> bare ({inputs}) => ({outputs}) {{ {body} }}'
        return Contender(name, onnx.parser.parse_model(text).SerializeToString(), feeds, remark)

    def _agrees(self, outputs: list[np.ndarray]) -> bool:
        pairs = zip(outputs, self._expected.values(), strict=True)
        return all(a.shape == b.shape and np.abs(a - b).max() <= SAME_WORK_WITHIN for a, b in pairs)

    def _does_the_work(self, stock: Stock) -> bool:
        try:
            return self._agrees([output.numpy() for output in stock.module(*self._inputs.values())])
        except RuntimeError:  # shapes that this code cannot take
            return False

    def _exported(self, name: str, stock: Stock, opset: int | None) -> Contender:
        """With dynamic sizes, like ours."""
        examples = stock_inputs(dict(zip(self._plan.inputs, plan_arguments(self._plan)["args"], strict=True)))
        dims = {name: dims for name, (_, dims) in self._plan.inputs.items()} | {"image": (1, 1, "h", "w")}
        if self._plan.variant.spec["kind"] == "tarflow":
            examples |= {
                name: examples[name][:, :, : examples["image"].numel()].contiguous() for name in "qk"
            }
        arguments = export_arguments(examples, dims, list(self._plan.outputs), 0) | {"opset_version": opset}
        try:
            content = ir.to_proto(trace(stock.module, arguments)).SerializeToString()
        except torch.onnx.OnnxExporterError as error:
            return Contender(name, remark=f"does not export: {root_cause(error)[:120]}")
        feeds = {name: tensor.numpy() for name, tensor in self._inputs.items()}
        return self._checked(Contender(name, content, feeds, stock.origin if opset is None else ""))

    def _checked(self, contender: Contender) -> Contender:
        assert contender.feeds is not None
        try:
            agrees = self._agrees(list(CpuSession(contender.content).run(contender.feeds).values()))
        except RunError as error:
            return Contender(contender.name, remark=f"does not run: {str(error)[:120]}")
        return contender if agrees else Contender(contender.name, remark="gives wrong numbers")
