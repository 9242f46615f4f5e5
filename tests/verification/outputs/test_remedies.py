"""A remedy is for the cause at hand."""

import onnx
import pytest
import torch
from support import codes_of, finding_of, parse_graph
from vits import IMAGE, ViT, vit_export

from rope_export import backbone, check, fix
from rope_export.core.errors import RunError

pytestmark = pytest.mark.quick


def saved(tmp_path, body):
    onnx.save(parse_graph(f"g (float[n, t] x) => (float[n, t] y) {{ {body} }}"), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_backbone_does_not_advise_running_itself(tmp_path):
    def baked(rows, columns, pixels):
        return rows, columns / float((columns.shape[0] > 10 and 2) or 1)

    report = backbone((ViT(positions=baked), IMAGE))
    assert codes_of(report) == {"mismatch"}
    assert "rope-export" not in finding_of(report, "mismatch").remedy != ""
    file = vit_export(ViT(positions=baked), tmp_path / "m.onnx")
    assert (
        "rope-export backbone"
        in finding_of(check(file, against=(ViT(positions=baked), IMAGE)), "mismatch").remedy
    )


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        ("y = Unheard(x)", "operators"),
        (
            "a = Constant<value_float=0.5>() b = Constant<value_int=3>() r = Range(a, b, a) y = Add(x, r)",
            "arange",
        ),
        ("y = Neg(z) z = Neg(x)", "sorts"),
    ],
)
def test_an_invalid_graph_gets_the_hint_for_its_own_fault(body, advice, tmp_path):
    remedy = finding_of(check(saved(tmp_path, body)), "invalid").remedy
    assert [word for word in ("operators", "arange", "sorts") if word in remedy] == [advice]


def test_fix_sorts_the_nodes_as_promised(tmp_path):
    fix(saved(tmp_path, "y = Neg(z) z = Relu(x)"), tmp_path / "out.onnx").raise_for_failure()
    onnx.checker.check_model(tmp_path / "out.onnx")


def test_a_failure_of_the_analysis_is_not_the_files(tmp_path, monkeypatch):
    def fail(*_):
        raise RunError("an operator failed")

    file = vit_export(ViT(), tmp_path / "m.onnx")
    monkeypatch.setattr("rope_export.runtimes.weightless.evaluator.PartialEvaluator.__init__", fail)
    report = fix(file, tmp_path / "out.onnx")
    assert (report.passed, {found.code for found in report.findings}) == (True, {"analysis-failed"})
    assert codes_of(fix(file, tmp_path / "out.onnx", target="fused")) == {"analysis-failed"}


def test_a_wrong_weight_is_not_blamed_on_the_rope(llama, tmp_path):
    from small_models import model_of, text_export

    other = model_of("llama", tmp_path, logits=True)
    torch.nn.init.normal_(other.model.norm.weight)
    report = check(text_export(other, tmp_path / "m.onnx", output="logits", dynamo=False), against=llama)
    assert "outside RoPE" in finding_of(report, "mismatch").remedy
