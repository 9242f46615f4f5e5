"""A Llama's weights in the layouts that decoders are shipped in, written apart from transformers' code."""

import warnings
from dataclasses import dataclass

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from support import declared_shapes, run_as_declared
from torch import nn

HEADS = 4
KV_HEADS = 2
HEAD_DIM = 16
LAYERS = 2


@dataclass(frozen=True)
class Layout:
    # ids, or the tables themselves; "past" takes them from the past's length.
    positions: str = "ids"
    embeddings: bool = False
    mask_axes: int = 2
    tokens: int | None = None
    past: int | None = None
    only_new: bool = False
    in_place: bool = False
    last_token: bool = False
    opset: int = 18
    # Planted faults.
    fault: str = ""


def frequencies(model, length):
    parameters = model.config.rope_parameters
    ladder = parameters["rope_theta"] ** (-torch.arange(HEAD_DIM // 2) / (HEAD_DIM // 2))
    if parameters["rope_type"] != "longrope":
        return ladder
    short, long = (ladder / torch.tensor(parameters[key]) for key in ("short_factor", "long_factor"))
    return torch.where(length > parameters["original_max_position_embeddings"], long, short)


class Decoder(nn.Module):
    def __init__(self, model, layout, names):
        super().__init__()
        self.model = model
        self.layout = layout
        self.names = names

    def tables(self, given, tokens, past):
        layout = self.layout
        if layout.positions == "tables":
            return given["rope_cos"], given["rope_sin"]
        positions = given["position_ids"] if layout.positions == "ids" else torch.arange(tokens)[None] + past
        length = positions.max() + 1
        if layout.fault == "threshold by the step's own tokens":
            length = length * 0 + tokens
        if layout.fault == "always long":
            length = length + 10**6
        if layout.fault == "positions restart":
            positions = positions - positions[:, :1]
        if layout.fault == "positions wrap":
            positions = positions % 256
        angles = positions[:, None, :, None] * frequencies(self.model, length)
        amplitude = self.model.model.rotary_emb.attention_scaling
        return angles.cos() * amplitude, angles.sin() * amplitude

    def rotated(self, x, cos, sin):
        if self.layout.fault == "k is not rotated" and x.shape[1] == KV_HEADS:
            return x
        a, b = (x[..., ::2], x[..., 1::2]) if self.layout.fault == "pairing" else x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

    def bias(self, mask, tokens):
        if self.layout.mask_axes == 4:
            return mask
        if self.layout.fault == "holes are filled":
            mask = (mask.cumsum(1) > 0) & (mask.sum(1, keepdim=True) - mask.cumsum(1) + mask > 0)
        keys = torch.arange(mask.shape[1])
        offset = mask.shape[1] - tokens
        if self.layout.fault == "chunks are not offset":
            offset = offset * (torch.ones(()) * tokens == 1)
        back = (torch.arange(tokens) + offset)[:, None] - keys
        window = getattr(self.model.config, "sliding_window", None)
        allowed = (back >= 0) & (mask[:, None, None].long() > 0)
        if window and self.layout.fault == "no window in a prompt":
            allowed = allowed & ((back < window) | (torch.ones(()) * offset == 0))
        elif window:
            allowed = allowed & (back < window * (2 if self.layout.fault == "twice the window" else 1))
        return torch.where(allowed, 0.0, -1e4)

    def forward(self, *inputs):
        given = dict(zip(self.names, inputs, strict=True))
        layout = self.layout
        base = self.model.model
        x = given["inputs_embeds"] if layout.embeddings else base.embed_tokens(given["input_ids"])
        batch, tokens, _ = x.shape
        cos, sin = self.tables(given, tokens, given["past_key_values.0.key"].shape[2])
        bias = self.bias(given["attention_mask"], tokens)
        presents = []
        for index, layer in enumerate(base.layers):
            attention = layer.self_attn
            h = layer.input_layernorm(x)
            q, k, v = (
                each(h).view(batch, tokens, -1, HEAD_DIM).transpose(1, 2)
                for each in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            new = {"key": self.rotated(k, cos, sin), "value": v}
            whole = {kind: self.joined(given, index, kind, each) for kind, each in new.items()}
            if layout.fault == "unrotated present":
                presents += [self.joined(given, index, "key", k), whole["value"]]
            else:
                presents += (new if layout.only_new else whole).values()
            keys, values = (each.repeat_interleave(HEADS // KV_HEADS, 1) for each in whole.values())
            weights = (self.scores(self.rotated(q, cos, sin), keys) + bias).softmax(-1)
            x = x + attention.o_proj((weights @ values).transpose(1, 2).flatten(2))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        if layout.last_token:
            x = x[:, :1] if layout.fault == "first token" else x[:, -1:]
        return self.model.lm_head(base.norm(x)), *presents

    def scores(self, q, keys):
        scores = q @ keys.transpose(2, 3) / (5 if self.layout.fault == "scale" else 4)
        return 30 * (scores / 30).tanh() if self.layout.fault == "soft cap" else scores

    def joined(self, given, index, kind, new):
        past = given[f"past_key_values.{index}.{kind}"]
        if not self.layout.in_place:
            return torch.cat([past, new], 2)
        return past.scatter(2, given["cache_position"][:, None].expand_as(new), new)


def decoder_export(model, path, **settings):
    layout = Layout(**settings)
    batch = 1 if layout.past else 2
    tokens = layout.tokens or 3
    past = layout.past or 5
    total = past if layout.in_place else past + tokens
    inputs = {"input_ids": (torch.ones(batch, tokens, dtype=torch.int64), "batch tokens")}
    if layout.embeddings:
        inputs = {"inputs_embeds": (torch.ones(batch, tokens, 64), "batch tokens")}
    inputs["attention_mask"] = torch.ones(batch, total, dtype=torch.int64), "batch total"
    if layout.mask_axes == 4:
        inputs["attention_mask"] = torch.zeros(batch, 1, tokens, total), "batch - tokens total"
    if layout.positions == "ids":
        inputs["position_ids"] = torch.ones(batch, tokens, dtype=torch.int64), "batch tokens"
    if layout.positions == "tables":
        table = torch.ones(batch, 1, tokens, HEAD_DIM // 2)
        inputs |= {name: (table.clone(), "batch - tokens") for name in ("rope_cos", "rope_sin")}
    if layout.in_place:
        inputs["cache_position"] = torch.arange(tokens), "tokens"
    cache = [f"{index}.{kind}" for index in range(LAYERS) for kind in ("key", "value")]
    for name in cache:
        inputs[f"past_key_values.{name}"] = torch.zeros(batch, KV_HEADS, past, HEAD_DIM), "batch - past"
    dynamic = set() if layout.past else {"batch", "past", "total"} | (set() if layout.tokens else {"tokens"})
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Decoder(model, layout, list(inputs)).eval(),
            tuple(example for example, _ in inputs.values()),
            path,
            input_names=list(inputs),
            output_names=["logits", *(f"present.{name}" for name in cache)],
            dynamic_axes={
                name: {axis: word for axis, word in enumerate(words.split()) if word in dynamic}
                for name, (_, words) in inputs.items()
            },
            opset_version=layout.opset,
            dynamo=False,
        )
    return path


def grouped_query_export(model, path, interleaved=0, rows=512, theta=1e4, window_buffer=False, int4=False):
    """With onnxruntime's own operators, a symbolic head size and no position_ids, as its builder writes."""
    nodes = []
    weights = []

    def constant(array):
        weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(weights)}"))
        return weights[-1].name

    def op(name, *inputs, outputs=None, **attributes):
        domain, _, name = name.rpartition(":")
        outputs = outputs or [f"v{len(nodes)}"]
        nodes.append(helper.make_node(name, inputs, outputs, f"n{len(nodes)}", domain=domain, **attributes))
        return outputs[0]

    def linear(x, *modules, **more):
        return op("MatMul", x, constant(torch.cat([m.weight for m in modules]).detach().T.numpy()), **more)

    def norm(x, module):
        scale = constant(module.weight.detach().numpy())
        return op("SimplifiedLayerNormalization", x, scale, epsilon=module.variance_epsilon, axis=-1)

    angles = np.outer(np.arange(rows), theta ** (-np.arange(HEAD_DIM // 2) / (HEAD_DIM // 2)))
    tables = [constant(each(angles).astype(np.float32)) for each in (np.cos, np.sin)]
    one = constant(np.array([1]))
    last = op("Cast", op("Sub", op("ReduceSum", "attention_mask", one, keepdims=0), one), to=6)
    total = op("Cast", op("Gather", op("Shape", "attention_mask"), constant(np.array(1))), to=6)
    x = op("Gather", constant(model.model.embed_tokens.weight.detach().numpy()), "input_ids")
    cache = []
    for index, layer in enumerate(model.model.layers):
        attention = layer.self_attn
        mlp = layer.mlp
        names = [f"{index}.key", f"{index}.value"]
        qkv = linear(norm(x, layer.input_layernorm), attention.q_proj, attention.k_proj, attention.v_proj)
        mixed = op(
            "com.microsoft:GroupQueryAttention",
            *(qkv, "", "", *(f"past_key_values.{name}" for name in names), last, total, *tables),
            outputs=[f"mixed{index}", *(f"present.{name}" for name in names)],
            num_heads=HEADS,
            kv_num_heads=KV_HEADS,
            do_rotary=1,
            rotary_interleaved=interleaved,
            local_window_size=getattr(model.config, "sliding_window", None) or -1,
            sliding_window_cache=int(window_buffer),
        )
        x = op("Add", x, linear(mixed, attention.o_proj))
        h = norm(x, layer.post_attention_layernorm)
        gate = linear(h, mlp.gate_proj)
        x = op(
            "Add",
            x,
            linear(op("Mul", op("Mul", gate, op("Sigmoid", gate)), linear(h, mlp.up_proj)), mlp.down_proj),
        )
        cache += names
    linear(norm(x, model.model.norm), model.lm_head, outputs=["logits"])
    info = helper.make_tensor_value_info
    inputs = [info("input_ids", 7, ["batch", "tokens"]), info("attention_mask", 7, ["batch", "total"])]
    inputs += [info(f"past_key_values.{name}", 1, ["batch", KV_HEADS, "past", "head"]) for name in cache]
    outputs = [info("logits", 1, ["batch", "tokens", model.config.vocab_size])]
    outputs += [info(f"present.{name}", 1, ["batch", KV_HEADS, "total", "head"]) for name in cache]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    proto = helper.make_model(
        helper.make_graph(nodes, "g", inputs, outputs, weights), opset_imports=opsets, ir_version=10
    )
    if int4:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantizer = MatMulNBitsQuantizer(proto, block_size=32, is_symmetric=True, accuracy_level=4)
        quantizer.process()
        proto = quantizer.model.model
    onnx.save(proto, path)
    return path


def prompt_logits(file, ids):
    """The logits of a file whose cache grows, in onnxruntime."""
    empty = np.zeros((len(ids), KV_HEADS, 0, HEAD_DIM))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": [np.arange(ids.shape[1])]}
    return run_as_declared(file, **dict.fromkeys(declared_shapes(file), empty) | feeds)[0]


def assert_gives_the_logits(file, model, tokens=60):
    ids = np.random.default_rng(0).integers(100, size=(1, tokens))
    np.testing.assert_allclose(
        prompt_logits(file, ids), model(torch.from_numpy(ids)).logits.detach(), atol=2e-4
    )


def assert_steps_give_the_logits(file, model, past):
    """For a file that takes one token a step, after a cache of this length that is padded on the left."""
    ids = torch.arange(3, 9)[None]
    names = [name for name in declared_shapes(file) if name.startswith("past_key_values")]
    cache = dict.fromkeys(names, np.zeros((1, KV_HEADS, past, HEAD_DIM)))
    for index, expected in enumerate(model(ids).logits[0].detach()):
        mask = np.arange(past + 1)[None] >= past - index
        feeds = {"input_ids": ids[:, index, None], "position_ids": [[index]], "attention_mask": mask}
        logits, *presents = run_as_declared(file, **feeds, **cache)
        cache = {name: each[:, :, 1:] for name, each in zip(names, presents, strict=True)}
        np.testing.assert_allclose(logits[0, 0], expected, atol=1e-4)
