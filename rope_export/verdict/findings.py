"""A finding: one thing wrong with one graph."""

import re
import traceback
from dataclasses import dataclass, replace

import onnx_ir as ir

from rope_export.core.errors import CrashError, FallbackError, Fp16OverflowError, RunError
from rope_export.verdict import codes
from rope_export.verdict.codes import Code, Severity
from rope_export.verdict.runtime_messages import without_runtime_noise

STACK_TRACE = "pkg.torch.onnx.stack_trace"
WRAPPERS = re.compile(r"-packages[/\\](torch|kernels)[/\\]")


@dataclass(frozen=True)
class Finding:
    code: str
    message: str
    remedy: str
    severity: Severity = "error"
    # Which graph, which node in it, and the line of Python that made the node if the exporter recorded it.
    subject: str = ""
    node: str | None = None
    location: str | None = None
    # The whole stack behind that line, or behind an export that failed.
    stack: str | None = None


def finding(code: Code, message: str, node: ir.Node | None = None, remedy: str | None = None) -> Finding:
    """Return a finding of this code. It has the code's own remedy, unless another is given."""
    found = Finding(code.name, without_runtime_noise(message), remedy or code.remedy, code.severity)
    return at_node(found, node) if node else found


def at_node(found: Finding, node: ir.Node) -> Finding:
    """Return the finding with the node, and with the line of Python that made it, if known."""
    location = source_line(node)
    stack = node.metadata_props.get(STACK_TRACE) or node.doc_string if location else None
    return replace(found, node=node_name(node), location=location, stack=stack)


def with_stack(found: Finding, error: BaseException) -> Finding:
    """Return the finding with the frames of the error's root cause. Its message may hold a whole graph."""
    while error.__cause__:
        error = error.__cause__
    return replace(found, stack="".join(traceback.format_tb(error.__traceback__)))


def node_name(node: ir.Node) -> str:
    return node.name or f"{node.op_type} -> {', '.join(str(value.name) for value in node.outputs)}"


def source_line(node: ir.Node) -> str | None:
    """Return the file and line of the model's own code that made a node, if the exporter recorded them."""
    # Dynamo's stack trace has the innermost frame last; TorchScript's doc string has it first.
    frames = re.findall(r'File "(.+)", line (\d+)', node.metadata_props.get(STACK_TRACE, ""))
    frames = frames[::-1] or re.findall(r"^(.+\.py)\((\d+)\):", node.doc_string or "", re.MULTILINE)
    lines = (":".join(frame) for frame in frames if not WRAPPERS.search(frame[0]))
    return next(lines, None)


def analysis_finding(error: RunError, work: str) -> Finding:
    return finding(codes.ANALYSIS_FAILED, f"{work} could not be done. {error}")


def run_finding(error: RunError, when: str) -> Finding:
    """Return the finding for an error of a runtime. `when` starts its message, as in "At 7 tokens"."""
    if isinstance(error, Fp16OverflowError):
        return finding(codes.FP16_OVERFLOW, f"{when}: {error}", error.node)
    if isinstance(error, CrashError):
        return finding(codes.RUNTIME_CRASH, f"{when}: {error}")
    if isinstance(error, FallbackError):
        return finding(codes.CPU_FALLBACK, f"{when}: {error}")
    return finding(codes.RUN_FAILED, f"{when}: {error}")
