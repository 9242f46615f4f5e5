"""A tiny decoder, node by node, with its RoPE in any spelling and with any fault."""

from dataclasses import replace

import numpy as np
import onnx
from net_reference import HEADS, weights
from onnx import helper, numpy_helper

PLAIN = (
    "halves",
    "swap",
    "matrix",
    "scatter",
    "2x2 sum",
    "2x2 product",
    "2x2 einsum",
    "tokens first",
    "casts",
)
PLAIN += ("quantized", "function", "subgraph")
FUSED = ("onnx", "onnx 3-D", "onnx ids", "microsoft", "microsoft 3-D", "grouped query")
TABLES = ("computed", "stored", "stored in fp16", "quantized")
POSITIONS = ("ids", "floats", "past", "mask", "start")


def feeds_for(net, ids, past=None):
    """One row. `past` holds the presents of the step before."""
    past = past or [np.zeros((1, HEADS, 0, net.head_dim), np.float32)] * 2 * net.layers
    before = past[0].shape[2]
    feeds = {"input_ids": np.array([ids]), "attention_mask": np.ones((1, before + len(ids)), np.int64)}
    positions = before + np.arange(len(ids))[None]
    feeds |= {
        "ids": {"position_ids": positions},
        "floats": {"where": positions.astype(np.float32)},
        "start": {"n": np.array([before], np.int32)},
    }.get(net.positions, {})
    return feeds | dict(zip(cache_names("past_key_values", net), past, strict=True))


def cache_names(prefix, net):
    return [f"{prefix}.{layer}.{kind}" for layer in range(net.layers) for kind in ("key", "value")]


class Nodes:
    """`g.Add(x, 1)` adds a node, and returns the name of its result."""

    def __init__(self, prefix="", stored=None):
        self.nodes = []
        self.prefix = prefix
        self.stored = stored

    def constant(self, value):
        array = np.asarray(value)
        tensor = numpy_helper.from_array(array.astype(np.float32) if array.dtype == np.float64 else array)
        if self.stored is None:
            return self.Constant(value=tensor)
        tensor.name = f"w{len(self.stored)}"
        self.stored.append(tensor)
        return tensor.name

    def __getattr__(self, operator):
        def add(*inputs, outputs=None, **attributes):
            names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
            name = f"{self.prefix}{operator}{len(self.nodes)}"
            self.nodes.append(helper.make_node(operator, names, outputs or [name], name, **attributes))
            return (outputs or [name])[0]

        return add

    def cut(self, x, start, end, step=1):
        return self.Slice(x, [start], [end], [-1], [step])

    def branch(self, name, make):
        inner = Nodes(f"{self.prefix}{name}{len(self.nodes)}.")
        result = inner.Identity(make(inner))
        return helper.make_graph(inner.nodes, name, [], [helper.make_tensor_value_info(result, 1, None)])

    def requantized(self, x, scale):
        return self.DequantizeLinear(self.QuantizeLinear(x, scale, np.int16(0)), scale, np.int16(0))


def plain_rotation(g, net, x, cos, sin):
    """x is `[batch, heads, tokens, head_dim]`, and the tables are `[batch, tokens, pairs]`."""
    spelling = net.spelling
    (a, b) = net.channels
    width = 2 * net.pairs
    if spelling == "tokens first":
        x = g.Transpose(x, perm=[2, 0, 1, 3])
        cos, sin = (g.Unsqueeze(g.Transpose(each, perm=[1, 0, 2]), [2]) for each in (cos, sin))
    else:
        cos = g.Unsqueeze(cos, [1])
        sin = g.Unsqueeze(sin, [1])
    whole = x
    x = g.cut(x, 0, width) if width < net.head_dim else x
    step = 2 if net.adjacent else 1
    first, second = (g.cut(x, int(each[0]), int(each[-1]) + 1, step) for each in (a, b))

    def joined(one, other):
        if not net.adjacent:
            return g.Concat(one, other, axis=-1)
        return g.Reshape(g.Concat(g.Unsqueeze(one, [-1]), g.Unsqueeze(other, [-1]), axis=-1), [0, 0, 0, -1])

    if spelling in ("swap", "matrix", "casts", "quantized"):
        matrix = np.zeros((width, width))
        matrix[b, a] = -1
        matrix[a, b] = 1
        swapped = g.MatMul(x, matrix) if spelling == "matrix" else joined(g.Neg(second), first)
        terms = [g.Mul(x, joined(cos, cos)), g.Mul(swapped, joined(sin, sin))]
        if spelling == "casts":
            terms = [g.Cast(g.Cast(each, to=10), to=1) for each in terms]
        y = g.Add(*([g.requantized(each, 2.0**-10) for each in terms] if spelling == "quantized" else terms))
    elif spelling.startswith("2x2"):
        entries = [g.Unsqueeze(each, [-1]) for each in (cos, g.Neg(sin), sin, cos)]
        matrices = g.Reshape(g.Concat(*entries, axis=-1), [0, 0, 0, 0, 2, 2])
        pairs = g.Concat(g.Unsqueeze(first, [-1]), g.Unsqueeze(second, [-1]), axis=-1)
        if spelling == "2x2 sum":
            y = g.ReduceSum(g.Mul(matrices, g.Unsqueeze(pairs, [-2])), [-1], keepdims=0)
        elif spelling == "2x2 product":
            y = g.Squeeze(g.MatMul(matrices, g.Unsqueeze(pairs, [-1])), [-1])
        else:
            y = g.Einsum(g.Squeeze(matrices, [1]), pairs, equation="btpij,bhtpj->bhtpi")
        y = g.Reshape(y if net.adjacent else g.Transpose(y, perm=[0, 1, 2, 4, 3]), [0, 0, 0, -1])
    else:
        real = g.Sub(g.Mul(first, cos), g.Mul(second, sin))
        imaginary = g.Add(g.Mul(first, sin), g.Mul(second, cos))
        y = g.ConstantOfShape(g.Shape(x)) if spelling == "scatter" else joined(real, imaginary)
        if spelling == "scatter":
            for channels, part in ((a, real), (b, imaginary)):
                y = g.ScatterElements(y, g.Expand(channels, g.Shape(part)), part, axis=-1)
    y = g.Concat(y, g.cut(whole, width, net.head_dim), axis=-1) if width < net.head_dim else y
    return g.Transpose(y, perm=[1, 2, 0, 3]) if spelling == "tokens first" else y


class Builder:
    def __init__(self):
        self.g = Nodes(stored=[])
        self.functions = []
        g = self.g
        self.batch, self.tokens = (g.Gather(g.Shape("input_ids"), axis) for axis in (0, 1))
        self.total = g.Gather(g.Shape("attention_mask"), 1)
        self.past = g.Gather(g.Shape("past_key_values.0.key"), 2)

    def positions(self, net):
        g = self.g
        counted = self.g.Unsqueeze(self.g.Range(0, self.tokens, 1), [0])
        if net.positions == "mask":
            sums = g.Sub(g.CumSum("attention_mask", 1), 1)
            ids = g.Max(g.Slice(sums, g.Unsqueeze(self.past, [0]), [2**40], [1]), 0)
        else:
            ids = {
                "ids": lambda: "position_ids",
                "floats": lambda: g.Cast("where", to=7),
                "past": lambda: g.Add(counted, self.past),
                "start": lambda: g.Add(counted, g.Cast("n", to=7)),
            }[net.positions]()
        ids = g.Expand(ids, g.Shape("input_ids"))
        length = g.Add(g.ReduceMax(ids, keepdims=0), 1)
        ids = ids if net.offset else g.Max(g.Sub(ids, self.past), 0)
        ids = g.Mod(ids, net.wrap) if net.wrap else g.Min(ids, net.clamp) if net.clamp else ids
        return g.Add(ids, net.shift) if net.shift else ids, length

    def chosen(self, net, length, make):
        g = self.g
        if not net.threshold:
            return g.constant(make(net.frequencies()))
        is_long, short, long = (
            g.Greater(length, net.threshold),
            *(make(net.frequencies(each)) for each in (0, 1)),
        )
        if net.chooser == "Where":
            return g.Where(is_long, long, short)
        branches = {
            f"{name}_branch": g.branch(name, lambda inner, each=each: inner.Cast(inner.constant(each), to=1))
            for name, each in (("then", long), ("else", short))
        }
        return g.If(is_long, **branches)

    def caches(self, net, length):
        g = self.g
        rows = np.arange(net.rows or net.context + net.shift)
        kind = np.float16 if net.tables == "stored in fp16" else np.float32

        def table(function, frequencies):
            angles = np.outer(rows, frequencies)
            angles = angles.astype(np.float16).astype(np.float64) if net.narrow else angles
            return (net.amplitude * function(angles)).astype(kind)

        tables = [self.chosen(net, length, lambda f, each=each: table(each, f)) for each in (np.cos, np.sin)]
        tables = [g.Cast(each, to=1) for each in tables] if kind == np.float16 else tables
        return [g.requantized(each, 2.0**-13) for each in tables] if net.tables == "quantized" else tables

    def rows(self, net, ids, length):
        g = self.g
        if net.tables != "computed":
            return [g.Gather(each, ids) for each in self.caches(net, length)]
        angles = g.Mul(g.Unsqueeze(g.Cast(ids, to=1), [-1]), self.chosen(net, length, lambda f: f))
        angles = g.Cast(g.Cast(angles, to=10), to=1) if net.narrow else angles
        return [g.Mul(each(angles), net.amplitude) for each in (g.Cos, g.Sin)]

    def rotated(self, net, x):
        g = self.g
        spelling = net.spelling
        ids, length = self.positions(net)
        if spelling in FUSED:
            attributes = {
                "interleaved": int(net.adjacent),
                "rotary_embedding_dim": 2 * net.pairs,
                "num_heads": HEADS,
            }
            flat = spelling.endswith("3-D")
            x = self.flattened(x) if flat else x
            if spelling.startswith("microsoft"):
                y = g.RotaryEmbedding(x, ids, *self.caches(net, length), domain="com.microsoft", **attributes)
            else:
                inputs = (
                    (*self.caches(net, length), ids)
                    if spelling == "onnx ids"
                    else self.rows(net, ids, length)
                )
                y = g.RotaryEmbedding(x, *inputs, **attributes)
            return self.split(net, y) if flat else y
        cos, sin = self.rows(net, ids, length)
        if spelling == "subgraph":
            branches = {
                f"{name}_branch": g.branch(name, lambda inner: plain_rotation(inner, net, x, cos, sin))
                for name in ("then", "else")
            }
            return g.If(g.Greater(self.past, 0), **branches)
        if spelling != "function":
            return plain_rotation(g, net, x, cos, sin)
        body = Nodes()
        name = f"Rotate{len(self.functions)}"
        result = plain_rotation(body, net, "x", "cos", "sin")
        opsets = [helper.make_opsetid("", 23)]
        self.functions.append(
            helper.make_function("local", name, ["x", "cos", "sin"], [result], body.nodes, opsets)
        )
        return getattr(g, name)(x, cos, sin, domain="local")

    def split(self, net, x):
        return self.g.Transpose(self.g.Reshape(x, [0, 0, HEADS, net.head_dim]), perm=[0, 2, 1, 3])

    def flattened(self, x):
        return self.g.Reshape(self.g.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, -1])

    def attention(self, net, index, q, k, v):
        g = self.g
        past, present = (cache_names(each, net)[2 * index :][:2] for each in ("past_key_values", "present"))
        if net.spelling == "grouped query":
            totals = g.ReduceSum("attention_mask", [1], keepdims=0)
            last = g.Cast(g.Sub(totals if net.offset else g.Sub(totals, self.past), 1), to=6)
            return g.GroupQueryAttention(
                *(q, k, v, *past, last, g.Cast(self.total, to=6)),
                *(self.caches(net, self.total) if net.rotates else ()),
                outputs=[f"mixed{index}", *present],
                domain="com.microsoft",
                num_heads=HEADS,
                kv_num_heads=HEADS,
                do_rotary=int(bool(net.rotates)),
                rotary_interleaved=int(net.adjacent),
            )
        heads = {name: self.split(net, each) for name, each in zip("qkv", (q, k, v), strict=True)}
        q, k, v = (self.rotated(net, each) if name in net.rotates else each for name, each in heads.items())
        k, v = (g.Concat(past[at], each, axis=2, outputs=[present[at]]) for at, each in enumerate((k, v)))
        keys = g.Range(0, self.total, 1)
        queries = g.Unsqueeze(g.Range(self.past, self.total, 1), [1])
        allowed = g.And(g.LessOrEqual(keys, queries), g.Unsqueeze(g.Cast("attention_mask", to=9), [1, 2]))
        scores = g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), net.head_dim**-0.5)
        return self.flattened(g.MatMul(g.Softmax(g.Where(allowed, scores, -1e4)), v))


def net_file(net, path, layer=None, **fault):
    """`fault` changes the settings of one layer, or of all."""
    builder = Builder()
    (embedding, matrices) = weights(net)
    g = builder.g
    x = g.Gather(embedding, "input_ids")
    for index, projections in enumerate(matrices):
        own = replace(net, **fault) if layer in (None, index) else net
        x = g.Add(x, builder.attention(own, index, *(g.MatMul(x, each) for each in projections)))
    g.Identity(x, outputs=["hidden"])
    info = helper.make_tensor_value_info
    dims = {"attention_mask": ["batch", "total"], "n": [1]}
    inputs = [
        info(name, helper.np_dtype_to_tensor_dtype(array.dtype), dims.get(name, ["batch", "tokens"]))
        for name, array in feeds_for(net, [0]).items()
        if array.ndim < 4
    ]
    pasts, presents = (
        [info(name, 1, ["batch", HEADS, axis, net.head_dim]) for name in cache_names(prefix, net)]
        for prefix, axis in (("past_key_values", "past"), ("present", "total"))
    )
    outputs = [info("hidden", 1, ["batch", "tokens", HEADS * net.head_dim]), *presents]
    opsets = [helper.make_opsetid(*each) for each in (("", 23), ("com.microsoft", 1), ("local", 1))]
    graph = helper.make_graph(g.nodes, "net", inputs + pasts, outputs, g.stored)
    onnx.save(
        helper.make_model(graph, opset_imports=opsets, functions=builder.functions, ir_version=11), path
    )
    return path
