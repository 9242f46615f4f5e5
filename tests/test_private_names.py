"""The private names that we use from our dependencies. A failure names each one that is gone."""

import importlib
import pkgutil
import re
import tomllib

import pytest
import torch
from support import ROOT
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

pytestmark = pytest.mark.quick

IMPORTED = re.compile(
    r"^\s*from ((?:torch|transformers|onnxscript|onnxruntime)\.[\w.]+) import ([\w, ]+)$", re.M
)
ATTRIBUTES = [
    "torch._check",
    "torch.onnx.ops:symbolic",
    "torch:SymBool.__bool__",
    "torch.fx.experimental._config:backed_size_oblivious",
    "torch.fx.experimental.sym_node:SymNode.guard_int",
    "torch.fx.experimental.sym_node:SymNode.guard_float",
    "torch.fx.experimental.symbolic_shapes:ShapeEnv.replace",
    "torch:ops.aten.randn.generator._schema",
    "torch:nn.Module._apply",
    "transformers:PreTrainedModel._from_config",
    "transformers:PreTrainedConfig._attn_implementation",
    "transformers:PreTrainedConfig._experts_implementation",
    "transformers.models.llama.modeling_llama:ALL_ATTENTION_FUNCTIONS.get_interface",
    "transformers.models.llama.modeling_llama:apply_rotary_pos_emb",
    "transformers.models.gpt_neox_japanese.modeling_gpt_neox_japanese:GPTNeoXJapaneseAttention._attn",
]


def imported_names():
    for file in (ROOT / "rope_export").rglob("*.py"):
        for module, names in IMPORTED.findall(file.read_text("utf-8")):
            yield from (f"{module}:{name.split()[0]}" for name in names.split(","))


def is_there(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        module, _, inner = name.partition(":")
        return is_submodule(f"{module}.{inner}")
    return True


def is_submodule(name):
    try:
        return bool(importlib.import_module(name))
    except ImportError:
        return False


def test_no_name_is_gone():
    names = {*imported_names(), *ATTRIBUTES}
    assert "torch.utils._python_dispatch:TorchDispatchMode" in names
    assert sorted(name for name in names if not is_there(name)) == []
    assert not is_there("torch.utils._python_dispatch:NoSuchName")


def test_no_attribute_of_an_instance_is_gone():
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    config = LlamaConfig()
    wanted = [
        (torch.nn.Module(), "_parameters _buffers"),
        (ShapeEnv(), "guards deferred_runtime_asserts"),
        (config, "_attn_implementation_internal sub_configs standardize_rope_params"),
        (LlamaRotaryEmbedding(config), "max_seq_len_cached original_max_seq_len original_inv_freq"),
    ]
    gone = [
        f"{type(each).__name__}.{name}"
        for each, names in wanted
        for name in names.split()
        if not hasattr(each, name)
    ]
    assert gone == []


@pytest.mark.parametrize("package", ["torch", "transformers", "onnxscript"])
def test_those_packages_have_an_upper_bound(package):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    requirements = [*project["dependencies"], *project["optional-dependencies"]["hf"]]
    assert [each for each in requirements if re.fullmatch(rf"{package}>=[\d.]+,<[\d.]+", each)]
