"""The built-in RoPEs in float64, from their published formulas and transformers' frequencies."""

import tomllib

import numpy as np
import torch
from support import ROOT, declared_shapes, run_as_declared
from transformers import LlamaConfig
from transformers.models.gpt_neox.modeling_gpt_neox import GPTNeoXRotaryEmbedding

GRID = 3, 5
# These are half pairs unless they are named here.
PAIRINGS = {
    "glm-4": "adjacent",
    "tarflow": "adjacent",
    "starflow": "adjacent",
    "deepseek-v3": "deinterleave",
    "gemma-4-vision": "half-per-axis",
}
# transformers' frequencies are in fp32, which the first of these allows for up to position 99.
TOLERANCES = {"fp32": 1e-4, "fp16": 0.01, "bf16": 0.06}


def spec_of(name):
    return tomllib.loads((ROOT / "rope_export" / "models" / "builtin" / f"{name}.toml").read_text())


def ladder(theta, pairs):
    return theta ** (-np.arange(pairs) / pairs)


def channels(pairing, pairs):
    """The first and the second channel of each pair, as they are read and as they are written."""
    index = np.arange(pairs)
    half = index, index + pairs
    adjacent = 2 * index, 2 * index + 1
    first = index + pairs // 2 * (index >= pairs // 2)
    per_axis = first, first + pairs // 2
    return {
        "half": (half, half),
        "adjacent": (adjacent, adjacent),
        "deinterleave": (adjacent, half),
        "half-per-axis": (per_axis, per_axis),
    }[pairing]


def turned(x, phasors, pairing="half"):
    """`phasors` is cos + i sin of each pair, and broadcasts against x but for its last axis."""
    read, write = channels(pairing, phasors.shape[-1])
    product = (x[..., read[0]] + 1j * x[..., read[1]]) * phasors
    result = x.astype(np.float64)
    result[..., write[0]] = product.real
    result[..., write[1]] = product.imag
    return result


def text_phasors(name, positions, layer_type=None):
    """`positions` is `[batch, tokens]`, or `[3, batch, tokens]` for an MRoPE."""
    spec = spec_of(name)
    parameters = spec["rope_parameters"].get(layer_type, spec["rope_parameters"])
    config = LlamaConfig(head_dim=spec["head_dim"], max_position_embeddings=spec["max_position_embeddings"])
    config.rope_parameters = dict(parameters)
    rotary = GPTNeoXRotaryEmbedding(config)
    # A call chooses the frequencies for this length.
    rotary(torch.zeros(1), torch.tensor([[int(positions.max())]]))
    angles = positions[..., None] * rotary.inv_freq.double().numpy()
    if sections := parameters.get("mrope_section"):
        index = np.arange(sum(sections))
        interleaved = np.where(index < 3 * sections[1], index % 3, 0)
        angles = np.choose(interleaved if name == "qwen3-vl" else np.arange(3).repeat(sections), angles)
    return rotary.attention_scaling * np.exp(1j * angles)


def axial_phasors(name, positions):
    """`positions` is `[tokens, 2]`."""
    spec = spec_of(name)
    frequencies = ladder(spec["rope_parameters"]["rope_theta"], spec["head_dim"] // 2)
    second = frequencies[1::2] if name == "pixtral" else frequencies[::2]
    angles = np.outer(positions[:, 0], frequencies[::2]), np.outer(positions[:, 1], second)
    return np.exp(1j * np.concatenate(angles, -1))


def grid_phasors(name, grid):
    spec = spec_of(name)
    places = np.indices(grid).reshape(2, -1).T
    if spec["kind"] == "tarflow":
        if "pt_seq_len" in spec:
            places = places * spec["pt_seq_len"] / np.sqrt(np.prod(grid))
        frequencies = ladder(1e4, spec["dim"] // 2)
    else:
        divisors = {"max": max(grid), "min": min(grid)}.get(spec.get("normalize_coords"), np.array(grid))
        places = 2 * (places + 0.5) / divisors - 1
        count = spec["embed_dim"] // spec["num_heads"] // 4
        periods = 1 / ladder(100, count)
        if "min_period" in spec:
            periods = np.geomspace(spec["min_period"], spec["max_period"], count)
        frequencies = 2 * np.pi / periods
    return np.exp(1j * (places[..., None] * frequencies).reshape(len(places), -1))


def positions_and_phasors(name, batch, tokens, grid=GRID, layer_type=None):
    """A graph's positions by their name, and their phasors as `[batch or 1, tokens, pairs]`."""
    spec = spec_of(name)
    random = np.random.default_rng(0)
    if spec["kind"] != "transformers":
        return {"grid": np.array(grid)}, grid_phasors(name, grid)[None]
    if spec["rope_parameters"].get("rope_type") == "axial":
        positions = random.integers(0, 99, (tokens, 2))
        return {"position_ids": positions}, axial_phasors(name, positions)[None]
    axes = (3,) if "mrope_section" in spec["rope_parameters"] else ()
    positions = random.integers(0, 99, (*axes, batch, tokens))
    return {"position_ids": positions}, text_phasors(name, positions, layer_type)


def assert_rotates(file, name, dtype="fp32", grid=GRID, layer_type=None, packed_heads=None):
    """Run a graph of q and k in onnxruntime, at a batch of 3 if it takes that."""
    shapes = declared_shapes(file)
    if packed_heads:
        shapes = {key: [None, packed_heads, None, shapes[key][-1] // packed_heads] for key in "qk"}
    usual = 3, 2, np.prod(grid) + spec_of(name).get("prefix_tokens", 0), None
    random = np.random.default_rng(1)
    q, k = (random.normal(size=[a or b for a, b in zip(shapes[key], usual, strict=True)]) for key in "qk")
    positions, phasors = positions_and_phasors(name, len(q), q.shape[2], grid, layer_type)
    rotated = slice(-phasors.shape[1], None)

    def laid_out(x):
        return x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1) if packed_heads else x

    results = run_as_declared(file, q=laid_out(q), k=laid_out(k), **positions)
    for x, actual in zip((q, k), results, strict=True):
        x[:, :, rotated] = turned(x[:, :, rotated], phasors[:, None], PAIRINGS.get(name, "half"))
        np.testing.assert_allclose(actual, laid_out(x), atol=TOLERANCES[dtype])


def assert_gives_tables(file, name, dtype="fp32"):
    """For a RoPE with half pairs."""
    positions, phasors = positions_and_phasors(name, 3, 7)
    cos, sin = run_as_declared(file, **positions)
    expected = np.tile(phasors, 2)
    np.testing.assert_allclose((cos + 1j * sin).reshape(expected.shape), expected, atol=TOLERANCES[dtype])
