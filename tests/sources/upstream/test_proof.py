from dataclasses import replace

import pytest
import torch
from prove_models import judge, rope_types
from support import LLAMA, codes_of, write_json
from transformers.models.llama import modeling_llama

import rope_export
from rope_export.sources.families import families, refusals


@pytest.mark.sampled(every=6)
@pytest.mark.parametrize("model_type", {family.name: name for name, family in families().items()}.values())
def test_one_type_of_each_family(model_type):
    assert judge(model_type) == (model_type, "proven", families()[model_type].name)


def test_a_model_that_chooses_its_layers_from_a_table():
    assert judge("recurrent_gemma")[1] == "proven"


def test_every_type_with_rope_has_one_row():
    assert set(rope_types()) == families().keys() | refusals().keys()
    assert not families().keys() & refusals().keys()


@pytest.mark.parametrize("graph", ["apply", "tables"])
def test_a_wrong_row_fails_and_says_what_would_match(tmp_path, monkeypatch, graph):
    monkeypatch.setitem(families(), "llama", replace(families()["llama"], pairing="adjacent"))
    report = rope_export.verify(write_json(tmp_path / "c.json", LLAMA), dtype="bf16", graph=graph)
    assert codes_of(report) == {"mismatch"}
    assert "against transformers" in report.findings[0].message
    assert "It would match with half pairing" in report.findings[0].message


def test_a_change_upstream_in_one_layer_blocks_the_export(tmp_path, monkeypatch):
    real = modeling_llama.LlamaAttention.forward

    def second_layer_turns_back(self, hidden_states, position_embeddings, **rest):
        cos, sin = position_embeddings
        return real(self, hidden_states, (cos, -sin if self.layer_idx else sin), **rest)

    monkeypatch.setattr(modeling_llama.LlamaAttention, "forward", second_layer_turns_back)
    report = rope_export.export(write_json(tmp_path / "c.json", LLAMA), tmp_path / "g.onnx")
    assert "layers.1.self_attn. It would match with the sign reversed" in report.findings[0].message
    assert not (tmp_path / "g.onnx").exists()


def test_a_helper_that_is_never_called_plays_no_part(tmp_path, monkeypatch):
    monkeypatch.setattr(modeling_llama, "apply_rotary_unused", torch.flip, raising=False)
    config = write_json(tmp_path / "c.json", LLAMA)
    rope_export.verify(config, dtype="fp16", graph="tables", length=5).raise_for_failure()


def test_deepseeks_switch_selects_half_split_pairs(tmp_path):
    config = write_json(tmp_path / "c.json", {"model_type": "deepseek_v3", "rope_interleave": False})
    assert rope_export.load(config)[0].rope.layout.pairing == "half"
    rope_export.export(config, tmp_path / "g.onnx", length=4, heads=1).raise_for_failure()
