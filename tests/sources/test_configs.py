import json

import numpy as np
import pytest
from formulas import ladder, turned
from prove_models import algebra_agrees
from support import CONFIGS, LLAMA, cli, graph_of, needs_configs, run, write_json

import rope_export
from rope_export import RequestError, load
from rope_export.sources.spec_file import spec_text

REFUSED = {
    "deepseek-v4-flash": "trailing channels",
    "glm-4-9b-chatglm": "remote code",
    "glm-4v": "without partial_rotary_factor = 0.5",
    "internvl2-2b-internlm2": "remote code",
    "phi-3-vision-su": "remote code",
    "phi-3.5-moe": "long_mscale",
    "phi-4-mini-reasoning": "remote code",
    "qwen-7b": "remote code",
}
VERIFIED = ["llama-3.1", "phi-3-longrope", "gemma-3-text", "qwen2-vl-2b", "dinov3-vitb16"]


@needs_configs
@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.json")), ids=lambda path: path.stem)
def test_real_configs(path):
    if path.stem in REFUSED:
        with pytest.raises(rope_export.UnsupportedError, match=REFUSED[path.stem]):
            load(path)
    elif path.stem in VERIFIED:
        rope_export.verify(path, dtype="fp32").raise_for_failure()
    else:
        assert all(map(algebra_agrees, load(path)))


CLEAN = json.dumps(LLAMA, indent=2)


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        json.dumps(dict(reversed(LLAMA.items()))),
        CLEAN.replace("10000", "1e4").replace("512", "512.0"),
        json.dumps(LLAMA | {"rope_scaling": None, "initializer_range": 1, "rope_interleaved": False}),
        json.dumps(LLAMA | {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}}),
        json.dumps(LLAMA | {"_attn_implementation": "someone/kernel", "auto_map": {"AutoConfig": "a.B"}}),
    ],
    ids=range(6),
)
def test_as_people_save_it(tmp_path, saved):
    (tmp_path / "any name").write_bytes(saved.encode())
    [clean] = load(write_json(tmp_path / "config.json", LLAMA).parent)
    [other] = load(tmp_path / "any name")
    assert (other.rope, spec_text(other.spec)) == (clean.rope, spec_text(clean.spec))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN[:-20], "not valid JSON"),
        ("[" * 100000, "nested"),
        ('{"model_type": "llama", "a": ' + '{"a": ' * 50 + "1" + "}" * 51, "nested"),
        ("[]", "no model_type"),
        ({"model_type": "lama"}, "unknown to the installed transformers"),
        ({"model_type": "bert"}, "declares no RoPE"),
        ({"model_type": "falcon", "alibi": True}, "no layer of falcon rotates"),
        ({"model_type": "vjepa2"}, "not a rotation"),
        (LLAMA | {"num_hidden_layers": 10**9}, "past the limit"),
        (LLAMA | {"rope_theta": float("nan")}, "rope_theta = nan"),
        (LLAMA | {"rope_theta": "10000"}, "rope_theta = '10000'"),
        (LLAMA | {"rope_scaling": {"type": "linear"}}, "factor"),
        (LLAMA | {"rope_scaling": {"type": "linear", "factor": 2, "gain": 3}}, "gain = 3"),
        (LLAMA | {"rope_ratio": 50}, "without rope_ratio = 50"),
        (LLAMA | {"rope_parameters": {"rope_theta": 5e5}}, "without rope_theta = 10000"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_bad_input_names_the_cause(tmp_path, content, message):
    (tmp_path / "config.json").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(RequestError, match=message):
        load(tmp_path)


def test_defaults_layers_and_ignored_keys_are_told(tmp_path):
    document = LLAMA | {"model_type": "smollm3", "num_hidden_layers": 4, "no_rope_layers": [1, 1, 0, 1]}
    del document["rope_theta"]
    [variant] = load(
        write_json(tmp_path / "c.json", document | {"pad_token_id": 0, "rope_scaling": {"beta_fast": 32}})
    )
    assert (variant.layers, variant.plain_layers) == ((0, 1, 3), (2,))
    assert variant.spec["rope_parameters"]["rope_theta"] == 2e6
    assert "rope_theta" in variant.defaults
    assert variant.rope.layout.width == 16
    assert "beta_fast = 32 is not read" in variant.notes[0]


@pytest.mark.slow
def test_show_writes_a_spec_that_gives_the_models_rope(tmp_path):
    config = write_json(
        tmp_path / "c.json", LLAMA | {"model_type": "glm4", "head_dim": 16, "pad_token_id": 0}
    )
    result = cli("show", config, "-o", tmp_path / "spec.toml")
    assert "adjacent" in result.stdout
    x = np.random.default_rng(0).standard_normal((1, 2, 9, 16), np.float32)
    actual, _ = run(graph_of(tmp_path / "spec.toml"), q=x, k=x, position_ids=np.arange(9)[None])
    # GLM-4 rotates half of each head.
    phasors = np.exp(1j * np.outer(np.arange(9), ladder(1e4, 4)))
    np.testing.assert_allclose(actual, turned(x, phasors, "adjacent"), atol=2e-6)


def test_export_lists_the_parts_when_it_must_choose(tmp_path):
    with pytest.raises(RequestError, match="--part text; --part vision"):
        rope_export.export(write_json(tmp_path / "c.json", {"model_type": "qwen2_vl"}), tmp_path / "g.onnx")


@pytest.mark.parametrize(
    "document",
    [
        LLAMA | {"rope_type": "linear", "factor": 4},
        {"model_type": "qwen2_vl_text", "mrope_section": [32, 16, 16]},
        {"model_type": "qwen2_5_vl", "rope_theta": 10000, "text_config": {"rope_theta": 1e6}},
        {"model_type": "modernbert", "rope_theta": 10000},
    ],
    ids=range(4),
)
def test_a_setting_in_the_wrong_place_is_named(tmp_path, document):
    with pytest.raises(RequestError, match="loads this file without"):
        load(write_json(tmp_path / "c.json", document))


COHERE = LLAMA | {"model_type": "cohere", "pad_token_id": 0}
# A setting, and its value where it changes nothing and where it is lost.
SETTINGS = [
    (LLAMA, "rope_config", {"base": 10000}, {"base": 500000}),
    (LLAMA, "apply_rope", True, False),
    (LLAMA, "is_neox_style", True, False),
    (LLAMA, "rope_scaling", {"factor": 1}, {"factor": 4}),
    (LLAMA, "rope_scaling", None, {"full_attention": {"rope_type": "linear", "factor": 4}}),
    (LLAMA, "blocks", [[{"rope_theta": 10000}]], [[{"rope_theta": 500000}]]),
    (LLAMA, "rotary_dim", 16, 6),
    (LLAMA, "use_rope", True, False),
    (LLAMA, "rotary_pct", 1, 0.25),
    (LLAMA, "partial_rotary_factor", 1.0, 0.5),
    (LLAMA, "rope_ratio", 1, 50),
    (LLAMA, "ropeTheta", 10000, 500000),
    (LLAMA, "rope_is_neox_style", True, False),
    (LLAMA, "use_dynamic_ntk", False, True),
    (LLAMA, "scaling_factor", 1, 4),
    (LLAMA, "rope_mode", "1d", "2d"),
    (LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2}}, "use_dynamic_ntk", True, False),
    ({"model_type": "dinov3_vit"}, "normalize_coords", "separate", "max"),
    (COHERE, "rope_interleaved", True, False),
    (LLAMA | {"model_type": "phi"}, "rotary_pct", 0.5, 1),
    ({"model_type": "mimo_v2_flash"}, "swa_rope_theta", 10000, 5000000),
]


@pytest.mark.parametrize(("base", "key", "agreeing", "lost"), SETTINGS, ids=[row[1] for row in SETTINGS])
def test_a_setting_is_refused_just_where_its_loss_changes_the_rope(tmp_path, base, key, agreeing, lost):
    def ropes(document):
        return [variant.rope for variant in load(write_json(tmp_path / "c.json", document))]

    assert ropes(base | {key: agreeing}) == ropes(base)
    with pytest.raises(RequestError, match=f"without {key}\\S* = "):
        ropes(base | {key: lost})


@pytest.mark.parametrize(
    ("wrap", "path"),
    [
        (lambda block: {"thinker": {"text_config": block}}, r"thinker\.text_config\."),
        (lambda block: {"stages": [{}, block]}, r"stages\[1\]\."),
    ],
    ids=["in a table", "in a list"],
)
@pytest.mark.parametrize(
    ("agreeing", "lost"),
    [
        ({"rope_theta": 10000}, {"rope_theta": 1e6}),
        ({"rope_scaling": {"type": "default"}}, {"rope_scaling": {"type": "linear", "factor": 1}}),
    ],
    ids=["theta", "type"],
)
def test_a_setting_in_a_block_that_transformers_does_not_read(tmp_path, wrap, path, agreeing, lost):
    assert load(write_json(tmp_path / "c.json", LLAMA | wrap(agreeing)))
    with pytest.raises(RequestError, match=f"without {path}rope_"):
        load(write_json(tmp_path / "c.json", LLAMA | wrap(lost)))


def test_a_parts_remote_type_that_transformers_knows_by_another_name(tmp_path):
    text = {"model_type": "kimi_k2", "rope_theta": 50000.0, "attention_dropout": 0.0}
    document = {"model_type": "kimi_k25", "auto_map": {"AutoConfig": "a.B"}, "text_config": text}
    [variant] = load(write_json(tmp_path / "c.json", document), part="text")
    assert variant.spec["rope_parameters"]["rope_theta"] == 50000
    with pytest.raises(RequestError, match="remote code"):
        load(write_json(tmp_path / "c.json", document | {"text_config": text | {"model_type": "other"}}))


def test_a_refusal_suggests_no_spec_file_that_nothing_has_proven(tmp_path):
    with pytest.raises(RequestError, match="remote code") as refusal:
        load(write_json(tmp_path / "c.json", LLAMA | {"model_type": "theirs", "auto_map": {}}))
    assert "kind =" not in refusal.value.remedy


def test_a_model_without_rope_is_refused_for_that_and_not_for_its_leftover_keys(tmp_path):
    with pytest.raises(RequestError, match="declares no RoPE") as refusal:
        load(write_json(tmp_path / "c.json", {"model_type": "nemotron_h", "rope_theta": 10000}))
    assert "spec file" not in refusal.value.remedy


def test_a_stray_setting_beside_the_tables_of_layer_types(tmp_path):
    full = {"rope_type": "yarn", "rope_theta": 5e5, "factor": 4.0, "original_max_position_embeddings": 128}
    tables = {"full_attention": full, "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
    base = {"model_type": "laguna", "num_hidden_layers": 2, "layer_types": list(tables)}

    def ropes(stray):
        return [
            each.rope
            for each in load(write_json(tmp_path / "c.json", base | {"rope_parameters": tables | stray}))
        ]

    assert ropes({"original_max_position_embeddings": 128}) == ropes({})
    with pytest.raises(RequestError, match=r"without rope_parameters\.factor = 8"):
        ropes({"factor": 8})


@needs_configs
def test_real_configs_that_put_their_settings_elsewhere():
    with pytest.raises(RequestError, match=r"thinker_config\.text_config\.rope_theta = 1000000"):
        load(CONFIGS / "mishandled" / "qwen3-asr.json")
    for name in ("mimo-v2-flash", "kimi-k2.5", "laguna-xs.2", "minimax-m3-vl"):
        assert all(map(algebra_agrees, load(CONFIGS / "mishandled" / f"{name}.json")))
