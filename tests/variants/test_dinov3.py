import io
import tomllib

import numpy as np
import pytest
import torch
from support import VECTORS, operators, run, vector_cases

from rope_export.variants.dinov3 import RopePositionEmbedding

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("spec", [path for path in VECTORS if "dinov3" in path.name], ids=lambda p: p.stem)
def test_matches_metas_outputs(spec):
    settings = tomllib.loads(spec.read_text())
    del settings["kind"]
    module = RopePositionEmbedding(**settings, **({"base": None} if "min_period" in settings else {}))
    for case in vector_cases(spec):
        sin, cos = module(H=int(case["grid"][0]), W=int(case["grid"][1]))
        np.testing.assert_allclose(sin, case["sin"], atol=1e-5)
        np.testing.assert_allclose(cos, case["cos"], atol=1e-5)


def test_documented_examples():
    rope = RopePositionEmbedding(64, num_heads=4)
    assert [round(p, 2) for p in rope.periods.tolist()] == [1.0, 3.16, 10.0, 31.62]
    assert [table.shape for table in rope(H=2, W=3)] == [(6, 16), (6, 16)]
    assert list(rope.state_dict()) == ["periods"]
    ranged = RopePositionEmbedding(64, num_heads=4, base=None, min_period=0.5, max_period=10.0)
    assert [round(p, 2) for p in ranged.periods.tolist()] == [0.5, 1.36, 3.68, 10.0]


def test_documented_errors():
    with pytest.raises(AssertionError):
        RopePositionEmbedding(60, num_heads=4)
    for settings in ({"base": None, "min_period": 1.0}, {"min_period": 1.0, "max_period": 2.0}):
        with pytest.raises(ValueError, match="base"):
            RopePositionEmbedding(64, num_heads=4, **settings)
    with pytest.raises(ValueError, match="normalize_coords"):
        RopePositionEmbedding(64, num_heads=4, normalize_coords="mean")(H=2, W=2)


@pytest.mark.parametrize("setting", ["shift_coords", "jitter_coords", "rescale_coords"])
def test_augments_in_training_only(setting):
    torch.manual_seed(0)
    plain = RopePositionEmbedding(64, num_heads=4)
    rope = RopePositionEmbedding(64, num_heads=4, **{setting: 2})
    assert not torch.allclose(rope(H=3, W=4)[0], plain(H=3, W=4)[0])
    assert torch.equal(rope.eval()(H=3, W=4)[0], plain(H=3, W=4)[0])


def test_uses_loaded_periods():
    rope = RopePositionEmbedding(16, num_heads=4)
    rope.load_state_dict({"periods": torch.tensor([4.0])})
    assert rope(H=2, W=1)[0][1, 0].item() == pytest.approx(np.sin(2 * np.pi * 0.5 / 4))


class FromImage(torch.nn.Module):
    def __init__(self, rope):
        super().__init__()
        self.rope = rope

    def forward(self, image):
        return self.rope(H=image.shape[0], W=image.shape[1])


@pytest.mark.parametrize("dynamo", [True, False])
def test_exports_right_on_other_grids_even_in_training_mode(dynamo):
    module = FromImage(RopePositionEmbedding(64, num_heads=4, normalize_coords="max", shift_coords=1.0))
    file = io.BytesIO()
    dynamic = torch.export.Dim.DYNAMIC
    axes = {"dynamic_shapes": ({0: dynamic, 1: dynamic},)} if dynamo else {"dynamic_axes": {"image": [0, 1]}}
    program = torch.onnx.export(
        module, (torch.zeros(4, 9),), None if dynamo else file, input_names=["image"], dynamo=dynamo, **axes
    )
    content = program.model_proto.SerializeToString() if dynamo else file.getvalue()
    assert not {"Tile", "If", "RandomUniform", "RandomUniformLike"} & set(operators(content))
    for case in vector_cases(next(path for path in VECTORS if path.stem == "dinov3-max")):
        sin, _ = run(content, image=np.zeros(case["grid"], np.float32))
        np.testing.assert_allclose(sin, case["sin"], atol=1e-5)
