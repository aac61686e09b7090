"""The models of `models.py` as PyTorch modules, with the same weights."""

import torch
from torch.nn import functional

from scripts.validate_cuda.models import Model


class _Twin(torch.nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.shape = model.shape
        for name, array in model.weights.items():
            self.register_buffer(name, torch.from_numpy(array))

    def pair(self, name):
        return getattr(self, name), getattr(self, f"{name}_bias")

    def linear(self, name, x):
        weight, bias = self.pair(name)
        return functional.linear(x, weight.t(), bias)

    def norm(self, name, x):
        return functional.layer_norm(x, x.shape[-1:], *self.pair(name))

    def conv(self, name, x, stride=1):
        weight, bias = self.pair(name)
        return functional.conv2d(x, weight, bias, stride, padding=weight.shape[-1] // 2)


class Chain(_Twin):
    def forward(self, x):
        return (torch.tanh(x * x + x) - x).relu() * x


class Transformer(_Twin):
    def forward(self, x):
        x = self.norm("embedded", functional.embedding(x, self.words) + self.positions)
        for i in range(self.shape.layers):
            q, k, v = (
                self.linear(f"{name}{i}", x).unflatten(-1, (self.shape.heads, -1)).transpose(1, 2)
                for name in "qkv"
            )
            mixed = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
            x = self.norm(f"first{i}", x + self.linear(f"o{i}", mixed))
            hidden = functional.gelu(self.linear(f"up{i}", x))
            x = self.norm(f"second{i}", x + self.linear(f"down{i}", hidden))
        return x


class Cnn(_Twin):
    def forward(self, x):
        x = functional.max_pool2d(self.conv("stem", x, stride=2).relu(), 3, stride=2, padding=1)
        for name, _, stride, projects in self.shape.blocks():
            y = self.conv(f"{name}_mid", self.conv(f"{name}_in", x).relu(), stride).relu()
            shortcut = self.conv(f"{name}_skip", x, stride) if projects else x
            x = (shortcut + self.conv(f"{name}_out", y)).relu()
        return self.linear("head", x.mean((2, 3)))


MODULES = {twin.__name__.lower(): twin for twin in (Chain, Transformer, Cnn)}
