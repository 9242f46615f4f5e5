from typing import get_args

import numpy as np
import onnx
import pytest
import torch
from formulas import assert_rotates
from hypothesis import given
from hypothesis import strategies as st
from small_models import assert_gives_the_first_output, folder_of, model_of
from support import needs, operators, run

import rope_export
from rope_export.core.layouts import Layout, Pairing
from rope_export.core.targets import parse_target
from rope_export.graphs.rotations import PackedRotation, rotation_for


def rotated(x, positions, head_dim):
    """Half-split pairs at theta 10,000, in float64."""
    first, second = np.split(x.reshape(*x.shape[:2], -1, head_dim), 2, -1)
    turned = (first + 1j * second) * np.exp(
        1j * positions[..., None, None] * 1e4 ** (-np.arange(0, head_dim, 2) / head_dim)
    )
    return np.concatenate([turned.real, turned.imag], -1).reshape(x.shape)


@pytest.mark.parametrize("target", ["portable", "fused"])
def test_q_and_k_as_the_projections_give_them(target, tmp_path):
    file = tmp_path / "g.onnx"
    data = tmp_path / "data"
    options = {"layout": "packed", "heads": 3, "kv_heads": 1, "test_data": data}
    rope_export.export("llama-2", file, target=target, **options).raise_for_failure()
    random = np.random.default_rng(0)
    q, k = (random.standard_normal((2, 5, width), np.float32) for width in (384, 128))
    positions = random.integers(0, 99999, (2, 5))
    for x, actual in zip((q, k), run(file, q=q, k=k, position_ids=positions), strict=True):
        np.testing.assert_allclose(actual, rotated(x, positions, 128), atol=2e-6)
    assert "Transpose" not in operators(file)
    assert onnx.load_tensor(data / "test_data_set_0" / "output_0.pb").dims == [1, 1, 384]
    rope_export.check(file, against="llama-2", target=target).raise_for_failure()


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("dinov3-vits16", "fused"),
        ("glm-4", "fused"),
        ("deepseek-v3", "fused"),
        pytest.param("tarflow", "qnn", marks=needs("qnn")),
    ],
)
def test_other_pairings(source, target, tmp_path):
    options = {"target": target, "layout": "packed", "dtype": "fp16", "heads": 2, "kv_heads": 2}
    size = {"grid": "3x5", "batch": 3} if target == "qnn" else {}
    rope_export.export(source, tmp_path / "g.onnx", **options, **size).raise_for_failure()
    assert_rotates(tmp_path / "g.onnx", source, "fp16", packed_heads=2)


def test_tables_have_no_layout():
    with pytest.raises(rope_export.RequestError, match="--layout"):
        rope_export.verify("llama-2", graph="tables", layout="packed")


@pytest.mark.slow
def test_a_whole_model_rotates_ahead_of_the_transpose(tmp_path):
    rope_export.backbone(
        folder_of("dinov3", tmp_path), tmp_path / "m.onnx", random_weights=True, target="fused"
    ).raise_for_failure()
    nodes = onnx.load(tmp_path / "m.onnx").graph.node
    makers = {name: node.op_type for node in nodes for name in node.output}
    assert {makers[node.input[0]] for node in nodes if node.op_type == "RotaryEmbedding"} == {"Add", "MatMul"}
    assert_gives_the_first_output(tmp_path / "m.onnx", model_of("dinov3", tmp_path))
    assert not rope_export.fix(tmp_path / "m.onnx", tmp_path / "again.onnx", target="fused").changed


@given(
    st.sampled_from(get_args(Pairing)),
    st.sampled_from(["portable", "fused"]),
    st.integers(1, 6),
    st.integers(0, 3),
    st.sampled_from([(5,), (3, 5)]),
)
def test_every_layout_with_tables_of_either_rank(pairing, target, quarter, rest, rows):
    layout = Layout(4 * quarter + 2 * rest, 2 * quarter, pairing)
    random = np.random.default_rng(0)
    x = random.standard_normal((3, 5, 2, layout.head_dim))
    angles = random.random((*rows, layout.pairs))
    turned = (x[..., layout.read[0]] + 1j * x[..., layout.read[1]]) * np.exp(1j * angles[..., None, :])
    expected = x.copy()
    expected[..., layout.write[0]] = turned.real
    expected[..., layout.write[1]] = turned.imag
    if target == "portable":
        angles = angles[..., layout.column_pairs] * layout.column_signs
    rotation = PackedRotation(rotation_for(layout, parse_target(target), torch.float64))
    packed = torch.from_numpy(x).flatten(2)
    angles = torch.from_numpy(angles)
    actual = rotation(packed, rotation.operands(packed, angles.cos(), angles.sin()))
    np.testing.assert_allclose(actual, expected.reshape(packed.shape), atol=1e-12)


def test_a_batch_of_images_that_share_their_positions_passes_check(tmp_path):
    file = tmp_path / "g.onnx"
    rope_export.export("gemma-4-vision", file, target="fused", layout="packed").raise_for_failure()
    assert "Transpose" not in operators(file)
    assert_rotates(file, "gemma-4-vision", packed_heads=16)
    rope_export.check(file, against="gemma-4-vision", target="fused").raise_for_failure()
