"""The gate can fail: each fault goes into a real graph, and must be caught."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from support import codes_of, graph_of, parse_graph, plan_of, verified

from rope_export.core.schedules import Fixed, frozen
from rope_export.core.sizes import Size
from rope_export.graphs import phasors, tables
from rope_export.graphs.build import build
from rope_export.graphs.rotations import FusedRotation


def with_rope(plan, **changes):
    return replace(plan, variant=replace(plan.variant, rope=replace(plan.rope, **changes)))


def scaled(rope, factors):
    return {"schedule": Fixed(frozen(rope.schedule.at(1) * factors))}


WRONG_ROPES = {
    "swapped axes": ("dinov3-vits16", lambda r: {"axes": r.axes[::-1]}, "axes swapped"),
    "wrong pairing": ("llama-2", lambda r: {"layout": replace(r.layout, pairing="adjacent")}, "adjacent"),
    "wrong sign": ("tarflow", lambda r: scaled(r, -1), "sign reversed"),
    "theta off by 1%": ("llama-2", lambda r: scaled(r, 1.01 ** (-np.arange(64) / 64)), ""),
    "frozen longrope": ("phi-3-longrope", lambda r: scaled(r, 1), "below the threshold"),
    "frozen dynamic": ("llama-2-dynamic", lambda r: scaled(r, 1), ""),
    "late threshold": ("phi-3-longrope", lambda r: {"schedule": replace(r.schedule, threshold=4097)}, ""),
    "missing amplitude": ("qwen2.5-yarn", lambda r: {"amplitude": 1.0}, "no amplitude"),
    "contiguous bands": ("qwen3-vl", lambda r: {"axes": tuple(sorted(r.axes))}, "contiguous"),
}


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("fault", WRONG_ROPES)
def test_a_wrong_rope(fault):
    source, change, hint = WRONG_ROPES[fault]
    plan = plan_of(source, dtype="bf16" if "theta" in fault else "fp32")
    report = verified(plan, build(with_rope(plan, **change(plan.rope))))
    assert codes_of(report) == {"mismatch"}
    assert hint in report.findings[0].message
    assert not report.passed


def test_a_baked_grid(monkeypatch):
    real = tables.side_positions

    def baked(scale, height, width, dtype):
        rows, columns = real(replace(scale, mode="index"), height, width, dtype)
        return rows * scale.side / 14, columns * scale.side / 14

    with monkeypatch.context() as patch:
        patch.setattr(tables, "side_positions", baked)
        content = build(plan_of("starflow"))
    statuses = {case.size: case.status for case in verified(plan_of("starflow"), content).cases}
    assert statuses["14x14 +5 prefix"] == "passed"
    assert statuses["64x48 +1 prefix"] == "failed"


def test_fp16_angles_which_the_cpu_would_hide(monkeypatch):
    plan = plan_of("llama-2", dtype="fp16")
    frequencies = torch.tensor(plan.rope.schedule.at(1)).half()

    def usual(self, positions):
        angles = positions.half()[..., None] * frequencies
        return angles.cos().float(), angles.sin().float()

    with monkeypatch.context() as patch:
        patch.setattr(phasors.Lookup, "forward", usual)
        patch.setattr(phasors, "lookup_radices", lambda count: [count])  # so that the guard stays apart
        content = build(plan)
    report = verified(plan, content)
    assert codes_of(report) == {"mismatch"}
    assert report.graphs[0].safe_position < 100


def test_a_rotated_prefix_token(monkeypatch):
    def from_the_first_patch(pair, count):
        return tuple(torch.cat([table[:1].expand(count, -1), table]) for table in pair)

    with monkeypatch.context() as patch:
        patch.setattr(tables, "_with_prefix", from_the_first_patch)
        content = build(plan_of("dinov3-vits16"))
    assert codes_of(verified(plan_of("dinov3-vits16"), content)) == {"mismatch"}


def test_a_batch_1_table(monkeypatch):
    plan = plan_of("dinov3-vits16", "fused")
    with monkeypatch.context() as patch:
        patch.setattr(FusedRotation, "operands", lambda self, x, cos, sin: (cos[None], sin[None]))
        patch.setattr(
            "rope_export.graphs.build.TRACED_DIMS", {"batch": 1, "heads": 6, "kv_heads": 7, "tokens": 47}
        )
        model = ir.from_proto(onnx.load_from_string(build(plan)))
    for value in (*model.graph.inputs[:2], *model.graph.outputs):
        value.shape = ir.Shape(["batch", *value.shape[1:]])
    report = verified(plan, ir.to_proto(model).SerializeToString())
    assert codes_of(report) == {"run-failed"}
    assert "batch 3" in report.findings[0].message


def edited(source, nodes, **plan):
    """The real graph, with `nodes` leading from its q_rot, renamed x, to the new q_rot."""
    model = onnx.load_from_string(graph_of(source, **plan))
    for node in model.graph.node:
        node.output[:] = ["x" if name == "q_rot" else name for name in node.output]
    model.graph.node.extend(parse_graph(f"g () => () {{ {nodes} }}").graph.node)
    return model.SerializeToString()


TILE = "r = Constant<value_ints=[1, 1, 1, 1]>() {} = Tile(x, r)"
BRANCHES = f"then_branch = t () => (float[a,b,c,d] y) {{ {TILE.format('y')} }}, else_branch = e () => (float[a,b,c,d] z) {{ z = Identity(x) }}"  # noqa: E501
EDITS = {
    "a Tile": (TILE.format("q_rot"), {"tile"}),
    "a Tile in a subgraph": (
        f"c = Constant<value=bool{{1}}>() q_rot = If<{BRANCHES}>(c)",
        {"tile", "control-flow"},
    ),
    "float64": ("d = Cast<to=11>(x) q_rot = Cast<to=1>(d)", {"wide-type"}),
    "a NaN": ("z = Sub(x, x) n = Div(z, z) q_rot = Add(x, n)", {"mismatch"}),
    "a gain of 1.00001": ("f = Constant<value_float=1.00001>() q_rot = Mul(x, f)", {"mismatch"}),
}


@pytest.mark.parametrize("fault", EDITS)
def test_an_edited_graph(fault):
    nodes, expected = EDITS[fault]
    assert codes_of(verified(plan_of("llama-2"), edited("llama-2", nodes))) == expected


def test_the_edit_itself_is_harmless():
    assert verified(plan_of("llama-2"), edited("llama-2", "q_rot = Identity(x)")).passed


def test_a_graph_that_answers_past_its_range():
    assert codes_of(verified(plan_of("llama-2", max_position=4095), graph_of("llama-2"))) == {"unguarded"}


def test_a_static_axis_and_a_dropped_input():
    content = graph_of("dinov3-vits16", fixed=Size(6, (2, 3)))
    assert {"static-axis", "dropped-input"} <= codes_of(verified(plan_of("dinov3-vits16"), content))


def test_another_opset():
    assert "opset" in codes_of(verified(plan_of("llama-2", "fused"), graph_of("llama-2")))


def test_a_run_that_compared_nothing_does_not_pass(monkeypatch):
    monkeypatch.setattr("rope_export.verification.rope_graphs.evidence.sweep", lambda plan, sizes: [])
    assert codes_of(verified(plan_of("llama-2"), graph_of("llama-2"))) == {"nothing-compared"}
