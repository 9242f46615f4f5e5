import math
import os

import numpy as np
import pytest
import torch
from meta_dinov3 import REGISTERS, MetaDino, Rope
from support import codes_of, run

from rope_export import Image, RequestError, backbone, check, fix, load
from rope_export.api.show import read_contents

PIXELS = torch.rand(1, 3, 22, 29, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def checkpoint(tmp_path):
    torch.save(MetaDino().state_dict(), tmp_path / "dinov3.pth")
    return tmp_path / "dinov3.pth"


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("gated", [False, True])
def test_a_checkpoint_gives_the_model_that_it_came_from(tmp_path, gated):
    model = MetaDino(gated)
    torch.save(model.state_dict(), tmp_path / "m.pth")
    report = backbone(tmp_path / "m.pth", tmp_path / "m.onnx")
    assert report.passed and report.checked == ["rules", "runs", "rope", "outputs"]
    [actual] = run(tmp_path / "m.onnx", pixel_values=PIXELS.numpy())
    np.testing.assert_allclose(actual, model(PIXELS), atol=1e-5)

    [rope] = read_contents(tmp_path / "m.onnx").ropes
    np.testing.assert_allclose(rope.frequencies, 2 * math.pi / model.rope_embed.periods.tile(2), rtol=1e-4)
    assert fix(tmp_path / "m.onnx", tmp_path / "fixed.onnx", image_size="22x29").passed


def test_layers_a_size_in_pixels_and_a_normalisation(checkpoint, tmp_path):
    file = tmp_path / "m.onnx"
    backbone(checkpoint, file, image_size="22x29", layers="0,-2", normalize="0.1,0.2,0.3/0.4,0.5,0.6")
    mean, std = torch.tensor([[0.1, 0.2, 0.3], [0.4, 0.5, 0.6]])[..., None, None]
    layers = MetaDino().layers((PIXELS - mean) / std)
    for actual, tokens in zip(run(file, image=255 * PIXELS.numpy()), layers[:2], strict=True):
        np.testing.assert_allclose(actual, tokens[:, 1 + REGISTERS :].mT.unflatten(2, (5, 7)), atol=2e-5)
    assert "outputs" in check(file, checkpoint).checked and check(file, checkpoint).passed
    assert "mismatch" in codes_of(check(file, checkpoint, normalize="imagenet"))


@pytest.mark.slow
def test_a_large_fixed_grid_gets_its_rope(checkpoint):
    report = backbone(checkpoint, grid="28x28")
    assert "rope" in report.checked and not report.findings


@pytest.mark.quick
def test_a_training_runs_model_is_chosen_by_a_word_of_its_name(tmp_path):
    state = MetaDino().state_dict()
    other = state | {"rope_embed.periods": 50 ** (torch.arange(4) / 4)}
    teacher = {f"backbone.{name}": weight for name, weight in other.items()}
    torch.save({"student": state, "teacher": teacher, "step": 7}, tmp_path / "run.pt")
    with pytest.raises(RequestError, match="student and teacher"):
        load(tmp_path / "run.pt")
    [variant] = load(tmp_path / "run.pt", part="teacher")
    np.testing.assert_allclose(
        variant.rope.schedule.at(1)[:4], 2 * math.pi / 50 ** (np.arange(4) / 4), rtol=1e-6
    )


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"extra": Trap()}, "No code in it is run"),
        ({"rope_embed.periods": None}, "not Meta's DINOv3.*file.py:function"),
        ({"rope_embed.periods": torch.tensor([1.0, 2, 9, 10])}, "follow from no base"),
        ({"cls_token": torch.tensor(1.0)}, "is not DINOv3's transformer"),
        ({"cls_norm.weight": torch.ones(32)}, "no place for its cls_norm"),
        ({"blocks.1.norm2.bias": None}, "nothing for .*norm2.bias"),
        ({"blocks.1.mlp.fc1.bias": torch.ones(3)}, "not those of a DINOv3"),
    ],
)
def test_a_checkpoint_that_cannot_be_mapped_is_refused(tmp_path, monkeypatch, change, cause):
    monkeypatch.chdir(tmp_path)
    torch.save(MetaDino().state_dict() | change, "m.pth")
    with pytest.raises(RequestError, match=cause):
        backbone("m.pth")
    assert os.listdir() == ["m.pth"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"grid": "999x999"}, "counts patches.*--image-size 999x999"),
        ({"image_size": "3x3"}, "0 patches"),
        ({"image_size": "8x8", "grid": "2x2"}, "one of them"),
        ({"layers": 3}, "no layer 3"),
        ({"normalize": "config"}, "do not say how"),
        ({"normalize": "124,116,104/58,57,57"}, "from 0 to 1"),
        ({"normalize": "0.5/0.5"}, "3 channels"),
        ({"normalize": "imagenet", "output": "folder/"}, "Name a file"),
    ],
)
def test_options_that_do_not_suit_are_refused(checkpoint, options, cause):
    with pytest.raises(RequestError, match=cause):
        backbone(checkpoint, **options)


@pytest.mark.slow
def test_metas_own_classes_get_their_rope_unless_a_head_attends_without_it(tmp_path):
    model = MetaDino()
    assert "rope" in backbone((model, Image(4)), tmp_path / "m.onnx").checked
    model.rope_embed.periods *= 1.02
    assert "rope-frequencies" in codes_of(check(tmp_path / "m.onnx", (model, Image(4))))

    class Stretching(Rope):
        def forward(self, *, H, W):
            return [table * (1.2 if H > 48 else 1) for table in super().forward(H=H, W=W)]

    other = MetaDino()
    other.rope_embed = Stretching()
    assert not check(tmp_path / "m.onnx", (other, Image(4))).passed

    attend = torch.nn.functional.scaled_dot_product_attention
    model.register_forward_hook(lambda _, __, tokens: attend(*[tokens[:, None]] * 3))
    report = backbone((model, Image(4)))
    assert report.passed and "rope" not in report.checked
