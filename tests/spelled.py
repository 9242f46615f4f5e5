"""One small encoder, with its RoPE spelled in the ways that do not export as they stand."""

import collections
import functools
import math

import torch
from torch import nn

from rope_export import Tokens

PAIRS = 4


def angles(count, dtype=torch.float32):
    return torch.outer(torch.arange(count, dtype=dtype), 50 ** -torch.linspace(0, 1, PAIRS, dtype=dtype))


def turned(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def by_angles(x, of):
    return turned(x, of.cos().to(x.dtype), of.sin().to(x.dtype))


@functools.cache
def remembered(count):
    return angles(count).cos(), angles(count).sin()


def float_size(_, x):
    return by_angles(x, angles(x.shape[2]) * 9 / float(x.shape[2]))


def root_size(_, x):
    return by_angles(x, angles(x.shape[2]) / math.sqrt(x.shape[2]))


def float64(_, x):
    return by_angles(x, angles(x.shape[2], torch.float64))


def bf16(_, x):
    return by_angles(x.to(torch.bfloat16), angles(x.shape[2])).float()


def complex_numbers(_, x):
    phasors = torch.exp(1j * angles(x.shape[2]))
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (PAIRS, 2))) * phasors.conj()).flatten(3)


def cached_by_largest(model, x):
    places = torch.arange(x.shape[2]).flip(0)
    count = int(places.max()) + 1
    return by_angles(x, model.tables.setdefault(count, angles(count))[places])


def cached_function(_, x):
    return turned(x, *remembered(x.shape[2]))


def operator(_, x):
    of = angles(x.shape[2]).expand(x.shape[0], -1, -1)
    return torch.onnx.ops.rotary_embedding(x, of.cos(), of.sin())


def switched(model, x):
    return by_angles(x, angles(x.shape[2]) * (2 if model.switches[1] > 0.5 else 1))


def learned_for_each_head(model, x):
    return by_angles(x, torch.arange(x.shape[2])[:, None] * model.frequencies)


class Places:
    def __init__(self):
        self.kept = collections.OrderedDict()

    def of(self, count):
        return self.kept.setdefault(count, torch.arange(count))

    @staticmethod
    @functools.cache
    def angles(count):
        return angles(count)


def cached_by_a_helper(model, x):
    return by_angles(x, model.places.angles(x.shape[2])[model.places.of(x.shape[2])])


def grown(model, x):
    if x.shape[2] > model.longest:
        model.longest = x.shape[2]
        model.table = angles(x.shape[2])
    return by_angles(x, model.table[: x.shape[2]])


def special_at_one_size(_, x):
    is_special = x.shape[2] > 100 and x.shape[2] % 71 == 0
    return by_angles(x, angles(x.shape[2]) * (2 if is_special else 1))


def under_autocast(_, x):
    with torch.autocast("cpu"):
        of = angles(x.shape[2]) @ torch.eye(PAIRS)
    return by_angles(x, of.float())


def angles_in_bf16(_, x):
    return by_angles(x, angles(x.shape[2], torch.bfloat16))


def by_the_data(_, x):
    return by_angles(x, angles(x.shape[2])) if x.mean() > -5 else x


def by_a_python_list(_, x):
    return by_angles(x, torch.stack([angles(2)[1] * place for place in range(x.shape[2])]))


@torch.no_grad()
def by_a_rare_operator(_, x):
    return by_angles(x, torch.special.bessel_j0(angles(x.shape[2])))


MENDED = (float_size, root_size, float64, bf16, complex_numbers, cached_by_largest, cached_function, operator)
MENDED += (cached_by_a_helper, switched, learned_for_each_head)


class Encoder(nn.Module):
    def __init__(self, rotate):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(9, 16)
        self.qk = nn.Linear(16, 32)
        self.rotate = rotate
        self.tables = {}
        self.places = Places()
        self.longest = 0
        self.switches = nn.Buffer(torch.tensor([0.0, 1.0]))
        self.frequencies = nn.Parameter(torch.rand(2, 1, PAIRS))

    def forward(self, input_ids):
        x = self.embed(input_ids)
        q, k = (each.unflatten(-1, (2, -1)).transpose(1, 2).contiguous() for each in self.qk(x).chunk(2, -1))
        return (self.rotate(self, q) @ self.rotate(self, k).transpose(2, 3)).softmax(-1) @ x[:, None]


def encoder(rotate):
    return Encoder(rotate).eval(), Tokens(9, mask=None)
