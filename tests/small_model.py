"""A two-layer model that takes a tensor, and losses that are built around it from outside."""

import torch
from torch import nn

from deepspeed_ext import full_param


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
        self.temperature = nn.Parameter(torch.ones(2))  # for the loss alone

    def forward(self, x):
        return self.second(torch.tanh(self.first(x.to(self.temperature.dtype))))


def plain(model, data):
    return model(data.randn(2, 6)).square().mean()


def regularised(model, data):
    module = getattr(model, "module", model)
    return plain(model, data) * module.temperature.sum() + full_param(module.first.weight).square().sum()


def penalty(model, data):
    x = data.randn(2, 6).requires_grad_()
    return torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0].square().sum()


LOSSES = {
    "regularised": regularised,
    "twice through": lambda model, data: model(model(data.randn(2, 6))).square().mean(),
    "penalised": lambda model, data: plain(model, data) + penalty(model, data),
}


class Experts(nn.Module):
    """All ranks use the first expert until a schedule has settled, and then stop. No rank ever uses the last."""

    def __init__(self):
        super().__init__()
        self.shared, self.experts = nn.Linear(5, 7), nn.ModuleList(nn.Linear(7, 3) for _ in range(4))

    def forward(self, data):
        x = self.shared(data.randn(2, 5, dtype=self.shared.bias.dtype)).tanh()
        chosen = 0 if data.number in (0, 1, 2, 3, 4, 8) else 1 + (data.number == 6 and data.rank == 1)
        return (self.experts[chosen](x).float() - 1).square().mean()
