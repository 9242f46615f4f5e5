import numpy as np
import onnx
import pytest
from small_models import folder_of
from support import needs, operators, run

import rope_export


def rotated(x, positions, head_dim):
    """Half-split pairs at theta 10,000, in float64."""
    first, second = np.split(x.reshape(*x.shape[:2], -1, head_dim), 2, -1)
    turned = (first + 1j * second) * np.exp(
        1j * positions[..., None, None] * 1e4 ** (-np.arange(0, head_dim, 2) / head_dim)
    )
    return np.concatenate([turned.real, turned.imag], -1).reshape(x.shape)


@pytest.mark.parametrize("target", ["portable", "fused"])
def test_q_and_k_as_the_projections_give_them(target, tmp_path):
    file, data = tmp_path / "g.onnx", tmp_path / "data"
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
        ("gemma-4-vision", "fused"),
        pytest.param("tarflow", "qnn", marks=needs("qnn")),
    ],
)
def test_other_pairings(source, target):
    rope_export.verify(source, target=target, layout="packed", dtype="fp16").raise_for_failure()


def test_tables_have_no_layout():
    with pytest.raises(rope_export.RequestError, match="--layout"):
        rope_export.verify("llama-2", graph="tables", layout="packed")


def test_a_whole_model_rotates_ahead_of_the_transpose(tmp_path):
    rope_export.backbone(
        folder_of("dinov3", tmp_path), tmp_path / "m.onnx", target="fused"
    ).raise_for_failure()
    nodes = onnx.load(tmp_path / "m.onnx").graph.node
    makers = {name: node.op_type for node in nodes for name in node.output}
    assert [makers[node.input[0]] for node in nodes if node.op_type == "RotaryEmbedding"] == ["Reshape"] * 4
    assert not rope_export.fix(tmp_path / "m.onnx", tmp_path / "again.onnx", target="fused").changed
