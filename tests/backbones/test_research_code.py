"""Ways of writing a vision model that are found in authors' own repositories."""

import numpy as np
import onnx
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from model_folders import edit_graph
from spelled import angles, by_angles, encoder
from support import codes_of, run
from torch.nn import functional

from rope_export import backbone, check
from rope_export.backbones.spellings.operators import _evenly_spaced
from rope_export.backbones.spellings.resizing import resized


def integer_einsum(_, x):
    return by_angles(x, torch.einsum("t,p->tp", torch.arange(x.shape[2]), angles(2)[1]))


def idle_squeeze(_, x):
    return by_angles(x, angles(x.shape[2])[None].squeeze((0, -1)).squeeze(axis=-1))


def evenly_spaced(_, x):
    return by_angles(x, 9 * torch.linspace(-1, 1, x.shape[2])[:, None] * angles(2)[1])


def resized_by_a_factor(_, x):
    table = functional.interpolate(
        angles(7).T[None, None], scale_factor=(1, (x.shape[2] + 0.1) / 7), mode="bicubic"
    )
    return by_angles(x, table[0, 0].T)


def resized_linearly(_, x):
    table = functional.interpolate(angles(41).T[None], scale_factor=(x.shape[2] + 0.1) / 41, mode="linear")
    return by_angles(x, table[0].T)


def branch_on_a_slice(_, x):
    tokens = x.shape[2]
    doubled = torch.cat([x, x, x], 2)[:, :, : 3 * tokens - 2]
    return by_angles(x if doubled.shape[2] == 0 else doubled[:, :, :tokens], angles(tokens))


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(
    "rotate",
    [resized_by_a_factor, integer_einsum, idle_squeeze, evenly_spaced, branch_on_a_slice, resized_linearly],
)
def test_the_graph_holds_at_sizes_that_were_never_tried(rotate, tmp_path):
    backbone(encoder(rotate), tmp_path / "m.onnx").raise_for_failure()
    for tokens in (3, 41, 98):
        ids = torch.randint(0, 9, (3, tokens))
        [actual] = run(tmp_path / "m.onnx", input_ids=ids.numpy())
        np.testing.assert_allclose(actual, encoder(rotate)[0](ids).detach(), atol=1e-4)


@pytest.mark.quick
@example(sides=(7, 7), lengths=(7, 7), mode="bicubic", align_corners=False)
@example(sides=(7, 7), lengths=(7, 9), mode="bilinear", align_corners=False)
@given(
    sides=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    lengths=st.tuples(st.integers(1, 20), st.integers(1, 20)),
    mode=st.sampled_from(["bilinear", "bicubic"]),
    align_corners=st.booleans(),
)
def test_a_resized_table_is_torchs(sides, lengths, mode, align_corners):
    table = torch.randn(1, 2, *sides, generator=torch.Generator().manual_seed(0))
    factors = [(length + 0.1) / side for length, side in zip(lengths, sides, strict=True)]
    options = {"scale_factor": factors, "mode": mode, "align_corners": align_corners}
    expected = functional.interpolate(table, **options)
    np.testing.assert_allclose(resized(functional.interpolate, table, **options), expected, atol=2e-5)


@pytest.mark.quick
@given(start=st.integers(-9, 9), end=st.integers(1, 40), steps=st.integers(1, 80))
def test_evenly_spaced_values_are_torchs(start, end, steps):
    np.testing.assert_allclose(
        _evenly_spaced(start, end, steps), torch.linspace(start, end, steps), atol=1e-5
    )


def indexed_evenly(_, x):
    return by_angles(x, angles(3)[(2 * torch.linspace(0, 1, x.shape[2])).long()])


def test_indices_from_a_linspace_of_dynamic_length_do_not_pass():
    """At 15 tokens, torch's middle value falls just short of 1."""
    [found, *_] = backbone(encoder(indexed_evenly)).findings
    assert "linspace" in found.message and "--length 13 passes" in found.remedy


def looped(_, x):
    return by_angles(x, torch.stack([angles(2)[1] * index for index in range(x.shape[2])]))


@pytest.mark.slow
def test_a_failure_names_the_line_and_a_size_that_works():
    [found, *_] = backbone(encoder(looped)).findings
    assert "test_research_code.py, line" in found.message and "range(x.shape[2])" in found.message
    assert "--length 13 passes" in found.remedy


class Detector(torch.nn.Module):
    """Its best tokens' scores differ by less than fp16's rounding."""

    def __init__(self):
        super().__init__()
        self.encoder, self.inputs = encoder(lambda _, x: by_angles(x, angles(x.shape[2])))
        self.score = torch.nn.Linear(16, 1)
        self.score.weight.data *= 0.1
        self.score.bias.data.fill_(-4.0)
        self.embed = torch.nn.Embedding(60, 16)

    def forward(self, input_ids):
        tokens = self.encoder(input_ids).transpose(1, 2).flatten(2)[..., :16] + self.embed.weight
        best = self.score(tokens)[..., 0].topk(30).indices
        return tokens.gather(1, best[..., None].expand(-1, -1, 16))


@pytest.mark.slow
def test_queries_that_tie_may_come_in_another_order_and_no_others_may(tmp_path):
    model = Detector().eval()
    backbone(
        (model, model.inputs), tmp_path / "m.onnx", length=60, target="qnn", provider="cpu"
    ).raise_for_failure()

    def reverse_the_queries(graph):
        [(index, top_k)] = ((index, node) for index, node in enumerate(graph.node) if node.op_type == "TopK")
        graph.initializer.append(onnx.numpy_helper.from_array(np.arange(30)[::-1], "backwards"))
        graph.node.insert(
            index + 1, onnx.helper.make_node("Gather", ["best", "backwards"], top_k.output[1:], axis=1)
        )
        top_k.output[1] = "best"

    edit_graph(tmp_path / "m.onnx", reverse_the_queries)
    assert "mismatch" in codes_of(check(tmp_path / "m.onnx", (model, model.inputs)))


class Flagged(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.inputs = encoder(lambda _, x: by_angles(x, angles(x.shape[2])))

    def hidden(self, ids, mask=None):
        return self.encoder(ids if mask is None else torch.where(mask, 0, ids))

    def forward(self, *arguments, training=False):
        return self.hidden(*arguments)


def test_a_flag_from_torchscripts_exporter_is_no_mask(tmp_path):
    model = Flagged().eval()
    example = (torch.ones(1, 9, dtype=torch.int64),)
    torch.onnx.export(model, example, tmp_path / "m.onnx", dynamo=False, input_names=["input_ids", "mask"])
    report = check(tmp_path / "m.onnx", (model, model.inputs))
    assert report.passed and any("mask is one truth value" in note for note in report.notes)
