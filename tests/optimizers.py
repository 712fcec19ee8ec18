"""Real optimizers, most of which depend on shapes. Each function takes a model's parameters."""

import warnings

import torch


class Apart(torch.optim.Optimizer):
    """Several optimizers as one, each with a state of its own."""

    def __init__(self, *optimizers):
        self.optimizers = optimizers
        super().__init__([group for optimizer in optimizers for group in optimizer.param_groups], {})

    def step(self, closure=None):
        for optimizer in self.optimizers:
            optimizer.step()


class InTurn(Apart):
    """As docs/optimizers.md has it."""

    def step(self, closure=None):
        groups = iter(self.param_groups)  # load_state_dict replaces the groups and the state
        for optimizer in self.optimizers:
            optimizer.param_groups, optimizer.state = [next(groups) for _ in optimizer.param_groups], self.state
            optimizer.step()


def matrices_and_rest(params):
    params = [param for param in params if param.requires_grad]
    return [param for param in params if param.ndim == 2], [param for param in params if param.ndim != 2]


def muon(params):
    matrices, rest = matrices_and_rest(params)
    return InTurn(torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(rest, lr=0.01))


def adafactor(params):
    return torch.optim.Adafactor(params, lr=0.02)


def hf_adafactor(params):
    from transformers.optimization import Adafactor

    return Adafactor(params, lr=0.02, relative_step=False, beta1=0.9)


def galore(params):
    from galore_torch import GaLoreAdamW

    matrices, rest = matrices_and_rest(params)
    projection = {"rank": 2, "update_proj_gap": 3, "scale": 0.25, "proj_type": "std"}
    return GaLoreAdamW([{"params": rest}, {"params": matrices, **projection}], lr=0.01, no_deprecation_warning=True)


def collection():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import pytorch_optimizer
    return pytorch_optimizer


def two_groups(params):
    matrices, rest = matrices_and_rest(params)
    return [{"params": matrices, "weight_decay": 0.1}, {"params": rest, "weight_decay": 0.0}]


def lamb(params):
    return collection().Lamb(two_groups(params), lr=0.02)


def lamb_with_global_norm(params):
    return collection().Lamb(two_groups(params), lr=0.02, pre_norm=True, max_grad_norm=0.1)


def shampoo(params):
    matrices, rest = matrices_and_rest(params)  # it cannot step a scalar
    return Apart(collection().Shampoo(matrices, lr=0.02, momentum=0.5, matrix_eps=1e-2), torch.optim.SGD(rest))


def soap(params):
    return collection().SOAP(two_groups(params), lr=0.01, precondition_frequency=2)


def other_muon(params):
    matrices, rest = matrices_and_rest(params)
    return collection().Muon([{"params": matrices, "use_muon": True}, {"params": rest, "use_muon": False}])


def prodigy(params):
    return collection().Prodigy(two_groups(params), d0=1e-3)


NEED_SHAPES = [muon, adafactor, hf_adafactor, galore, lamb, shampoo, soap, other_muon]
COUPLE = [prodigy, lamb_with_global_norm]


def adamw(params):
    return torch.optim.AdamW(params, lr=0.01, eps=0.03, weight_decay=0.5)


def amsgrad(params):
    return torch.optim.AdamW(params, lr=0.01, eps=0.03, weight_decay=0.5, amsgrad=True)


def decaying_sgd(params):
    return torch.optim.SGD(params, lr=0.1, momentum=0.5, weight_decay=0.3)
