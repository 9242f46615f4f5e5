"""Every output is written, and every output is compared."""

import numpy as np
import onnx
import pytest
import torch
from small_models import assert_gives_the_first_output, folder_of, model_of
from support import codes_of, edited, finding_of, run
from vits import IMAGE, Features, ViT, vit_export

from rope_export import backbone, check

RETURNS = {
    "list": (lambda maps: maps, ["output_0", "output_1"]),
    "named tuple": (lambda maps: Features(*maps), ["coarse", "fine"]),
    "nested": (
        lambda maps: {"maps": maps, "logits": maps[1].mean(1), "same": maps[1], "none": None},
        ["maps.0", "maps.1", "logits", "same"],
    ),
}


def output_names(path):
    return [value.name for value in onnx.load(path).graph.output]


@pytest.mark.parametrize("kind", RETURNS)
def test_backbone_writes_every_tensor_under_its_own_name(kind, tmp_path):
    returns, names = RETURNS[kind]
    backbone((ViT(returns=returns), IMAGE), tmp_path / "m.onnx").raise_for_failure()
    assert output_names(tmp_path / "m.onnx") == names
    image = torch.randn(2, 3, 8, 20)
    for actual, expected in zip(
        run(tmp_path / "m.onnx", pixel_values=image.numpy()), ViT(returns=list)(image), strict=False
    ):
        np.testing.assert_allclose(actual, expected.detach(), atol=2e-5)


@pytest.mark.slow
def test_a_users_language_model_gives_logits_and_a_folder_its_hidden_state(llama, tmp_path):
    backbone(llama, tmp_path / "m.onnx").raise_for_failure()
    assert output_names(tmp_path / "m.onnx") == ["logits"]
    assert_gives_the_first_output(tmp_path / "m.onnx", llama)
    backbone(
        folder_of("dinov3", tmp_path), tmp_path / "m.onnx", random_weights=True, grid="2x3"
    ).raise_for_failure()
    assert output_names(tmp_path / "m.onnx") == ["last_hidden_state"]
    assert_gives_the_first_output(tmp_path / "m.onnx", model_of("dinov3", tmp_path))


@pytest.mark.slow
def test_a_backbone_architecture_gives_its_feature_maps(tmp_path):
    folder = folder_of("dinov3", tmp_path, architectures=["DINOv3ViTBackbone"], out_indices=[1, 2])
    model = model_of("dinov3", tmp_path, architectures=["DINOv3ViTBackbone"], out_indices=[1, 2])
    model.save_pretrained(folder)
    backbone(folder, tmp_path / "m.onnx", random_weights=True).raise_for_failure()
    assert output_names(tmp_path / "m.onnx") == ["feature_maps.0", "feature_maps.1"]
    image = torch.randn(1, 3, 8, 12)
    for actual, expected in zip(
        run(tmp_path / "m.onnx", pixel_values=image.numpy()), model(image).feature_maps, strict=True
    ):
        np.testing.assert_allclose(actual, expected.detach(), atol=2e-5)
    check(tmp_path / "m.onnx", against=folder).raise_for_failure()


@pytest.mark.parametrize("names", [("coarse", "fine"), ("a", "b")], ids=["by name", "by position"])
def test_a_fault_in_the_second_output(names, tmp_path):
    model = ViT(returns=lambda maps: Features(*maps)), IMAGE
    assert check(vit_export(model[0], tmp_path / "m.onnx", names), against=model)
    for wrong in (lambda maps: (maps[0], maps[1] * 1.001), lambda maps: maps[::-1]):
        report = check(vit_export(ViT(returns=wrong), tmp_path / "m.onnx", names), against=model)
        assert codes_of(report) == {"mismatch"}


def test_an_output_is_found_by_its_shape(tmp_path):
    model = ViT(returns=lambda maps: (maps[1], maps[1][:, 0])), IMAGE
    for pick, passes in ((lambda maps: maps[1][:, 0], True), (lambda maps: maps[0][:, 0], False)):
        assert (
            check(vit_export(ViT(returns=pick), tmp_path / "m.onnx", ["embedding"]), against=model).passed
            == passes
        )


@pytest.mark.parametrize(
    ("nodes", "kind"),
    [("z = Sub(m, m) extra = Div(z, z)", "NaN"), ("z = Sub(m, m) extra = Div(m, z)", "Inf")],
)
def test_nan_or_inf_in_any_output_fails(nodes, kind, tmp_path):
    mean = "axes = Constant<value_ints=[1]>() m = ReduceMean<keepdims=0>(last_hidden_state, axes)"
    file = edited(vit_export(ViT(), tmp_path / "m.onnx"), f"{mean} {nodes}", ["float[b, 32] extra"])
    for against in (None, (ViT(), IMAGE)):
        assert (
            f"extra holds {kind}"
            in finding_of(check(file, against, ignore="unmatched-output"), "mismatch").message
        )


def test_an_output_that_the_model_lacks_is_a_finding(tmp_path):
    file = vit_export(
        ViT(returns=lambda maps: (maps[1], maps[1].mean(1))),
        tmp_path / "m.onnx",
        ["last_hidden_state", "mean"],
    )
    report = check(file, against=(ViT(), IMAGE))
    found = finding_of(report, "unmatched-output")
    assert (report.passed, found.severity, "mean" in found.message) == (True, "warning", True)
    # This could be a wrong form of the model's second output.
    two_outputs = ViT(returns=lambda maps: (maps[1], maps[0]))
    assert codes_of(check(file, against=(two_outputs, IMAGE))) == {"unmatched-output"}


class Prefill(torch.nn.Module):
    def __init__(self, model, layer):
        super().__init__()
        self.model = model
        self.layer = layer
        self.config = model.config

    def forward(self, input_ids, attention_mask):
        result = self.model(input_ids, attention_mask, use_cache=True, output_hidden_states=True)
        return result.logits, result.hidden_states[-1], result.cache.layers[self.layer].keys


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("layer", "passes"), [(1, True), (0, False)])
def test_logits_the_hidden_state_and_a_present_that_nothing_reads(layer, passes, llama, tmp_path):
    llama.save_pretrained(tmp_path / "saved")
    ids = torch.ones(2, 9, dtype=torch.int64)
    names = ["input_ids", "attention_mask"]
    torch.onnx.export(
        Prefill(llama, layer).eval(),
        (ids, ids.clone()),
        tmp_path / "m.onnx",
        input_names=names,
        output_names=["logits", "last_hidden_state", "present.1.key"],
        dynamic_axes={name: {0: "batch", 1: "tokens"} for name in names},
        dynamo=False,
    )
    assert check(tmp_path / "m.onnx", against=tmp_path / "saved").passed == passes
