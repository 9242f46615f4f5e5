import inspect

import numpy as np
import onnx
import pytest
import spelled
import torch
from hypothesis import given
from hypothesis import strategies as st
from spelled import encoder
from support import codes_of, finding_of, operators, run

import rope_export
from rope_export.backbones.spellings.operators import ExportableOperators


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("rotate", spelled.MENDED)
def test_the_graph_holds_at_a_size_that_was_never_tried(rotate, tmp_path):
    rope_export.backbone(encoder(rotate), file := tmp_path / "m.onnx").raise_for_failure()
    ids = torch.randint(0, 9, (3, 41))
    [actual] = run(file, input_ids=ids.numpy())
    tolerance = 0.05 if rotate is spelled.bf16 else 1e-4
    np.testing.assert_allclose(actual, encoder(rotate)[0](ids).detach(), atol=tolerance)
    graph = onnx.shape_inference.infer_shapes(onnx.load(file)).graph
    assert not {"Tile", "If"} & set(operators(file))
    assert onnx.TensorProto.DOUBLE not in {value.type.tensor_type.elem_type for value in graph.value_info}


def test_the_operator_is_fused_again(tmp_path):
    rope_export.backbone(encoder(spelled.operator), tmp_path / "m.onnx", target="fused").raise_for_failure()
    assert operators(tmp_path / "m.onnx").count("RotaryEmbedding") == 2
    ids = torch.randint(0, 9, (3, 41))
    [actual] = run(tmp_path / "m.onnx", input_ids=ids.numpy())
    np.testing.assert_allclose(actual, encoder(spelled.operator)[0](ids).detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("rotate", "cause"), [(spelled.angles_in_bf16, "angles in bf16"), (spelled.under_autocast, "autocast")]
)
def test_angles_in_bf16_are_another_model(rotate, cause):
    model, inputs = encoder(rotate)
    with pytest.raises(rope_export.RequestError, match=cause):
        rope_export.backbone((model, inputs))
    assert cause in str(rope_export.patch(model, inputs=inputs).left)


def test_the_second_half_of_a_condition_is_found():
    assert (
        "142 tokens"
        in finding_of(rope_export.backbone(encoder(spelled.special_at_one_size)), "mismatch").message
    )


def test_the_users_model_stays_as_it_was():
    model, inputs = encoder(spelled.grown)
    rope_export.backbone((model.train(), inputs)).raise_for_failure()
    assert (model.training, model.longest) == (True, 0)


@pytest.mark.parametrize(
    ("rotate", "code"),
    [
        (spelled.by_the_data, "x.mean() > -5"),
        (spelled.by_a_python_list, "for place in"),
        (spelled.by_a_rare_operator, "bessel_j0("),
    ],
)
def test_a_failure_names_the_users_line(rotate, code, capfd):
    report = rope_export.backbone(encoder(rotate))
    assert codes_of(report) == {"export-failed"}
    message = finding_of(report, "export-failed").message
    lines, first = inspect.getsourcelines(rotate)
    assert f"spelled.py, line {first + len(lines) - 1}," in message
    assert code in message
    assert len(message) < 500
    assert capfd.readouterr() == ("", "")


@given(
    st.lists(st.integers(1, 3), min_size=1, max_size=3), st.lists(st.integers(0, 6), min_size=3, max_size=4)
)
def test_other_operators_give_what_torch_gives(shape, counts):
    x = torch.arange(np.prod(shape)).reshape(shape)
    calls = [
        lambda: x.repeat(*counts),
        lambda: torch.tile(x, counts[:2]),
        lambda: x.repeat_interleave(counts[0]),
        lambda: torch.repeat_interleave(x, repeats=counts[1], dim=-1),
        lambda: torch.stack(list((x * 5 % 3).cummax(0))),
        lambda: torch.searchsorted(x // 2, x, right=counts[2] > 3),
    ]
    with ExportableOperators([], lambda _: None):
        actual = [call() for call in calls]
    assert all(torch.equal(each, call()) for each, call in zip(actual, calls, strict=True))


STEPS = [
    lambda z, w: z * w,
    lambda z, w: 2j * z.conj(),
    lambda z, w: z + w.real,
    lambda z, w: z - w,
    lambda z, w: z / w,
    lambda z, w: z.to(torch.complex64).flip(0)[None][0],
    lambda z, w: torch.cat([z, w])[1:3],
    lambda z, w: torch.polar(z.abs(), w.imag),
    lambda z, w: z.repeat(2, 1)[1:3].exp(),
    lambda z, w: -z + 1,
]


@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=3))
def test_pairs_of_reals_compute_what_complex_numbers_do(steps):
    def result():
        z, w = torch.view_as_complex(torch.linspace(-1, 0.9, 24).reshape(2, 2, 3, 2)).unbind()
        for step in steps:
            z = step(z, w)
        return torch.view_as_real(z.resolve_conj())

    with ExportableOperators([], lambda _: None):
        actual = result()
    torch.testing.assert_close(actual, result(), rtol=1e-4, atol=1e-5)
