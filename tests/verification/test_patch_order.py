import pytest
import torch
from small_models import image_export, model_of
from support import finding_of

from rope_export import check


@pytest.mark.parametrize("dynamo", [True, False])
def test_patches_that_are_flattened_by_columns_fail_from_the_config_alone(tmp_path, dynamo):
    model = model_of("dinov3", tmp_path)
    image_export(model, tmp_path / "right.onnx", dynamo=dynamo)
    report = check(tmp_path / "right.onnx", tmp_path / "dinov3", rope_only=True, target="onnxruntime")
    assert report.passed

    model.embeddings.patch_embeddings.register_forward_hook(lambda _, __, grid: torch.transpose(grid, 2, 3))
    image_export(model, tmp_path / "wrong.onnx", dynamo=dynamo)
    report = check(tmp_path / "wrong.onnx", tmp_path / "dinov3", rope_only=True, target="onnxruntime")
    assert "attention gets patch 20 in the place of 1" in finding_of(report, "rope-positions").message


@pytest.mark.parametrize(
    ("change", "code", "text"),
    [
        (
            lambda tokens: torch.cat([tokens[:, 1:], tokens[:, :1]], 1),
            "rope-positions",
            "patch 1 in the place of 0",
        ),
        (lambda tokens: torch.nn.functional.pad(tokens, (0, 0, 1, -1)), "rope-positions", "is no patch"),
        (lambda tokens: tokens.cumsum(1), "rope-unreadable", "could not be followed"),
    ],
    ids=["class token last", "shifted", "not followed"],
)
def test_tokens_that_leave_their_rows_do_not_pass(tmp_path, change, code, text):
    model = model_of("dinov3", tmp_path)
    model.embeddings.register_forward_hook(lambda _, __, tokens: change(tokens))
    image_export(model, tmp_path / "wrong.onnx", dynamo=False)
    report = check(tmp_path / "wrong.onnx", tmp_path / "dinov3", rope_only=True, target="onnxruntime")
    assert not report.passed and text in finding_of(report, code).message


def test_an_image_with_its_channels_last_passes(tmp_path):
    model = model_of("dinov3", tmp_path)

    class ChannelsLast(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, image):
            return self.model(image.permute(0, 3, 1, 2)).last_hidden_state

    axes = {"image": {0: "batch", 1: "height", 2: "width"}}
    example = (torch.zeros(2, 16, 24, 3),)
    torch.onnx.export(
        ChannelsLast(), example, tmp_path / "m.onnx", input_names=["image"], dynamic_shapes=axes
    )
    for against in (tmp_path / "dinov3", model):
        report = check(tmp_path / "m.onnx", against, target="onnxruntime")
        assert report.passed and "rope" in report.checked
