"""The fused update: its arguments, and its arithmetic in torch operations."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from .._torch import copy_each

ABSENT = -1
_PAGE = 4096
_BATCH = 1 << 20  # elements at a time, which bounds the temporaries


class Piece(NamedTuple):
    """Where `numel` consecutive elements lie: for each operand, a tensor's place in its list and an offset in it.

    Both moments are laid out as the masters are.
    """

    numel: int
    master: int
    master_offset: int
    grad: int = ABSENT
    grad_offset: int = 0
    weight: int = ABSENT
    weight_offset: int = 0


class AdamOptions(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float = 0.0
    decoupled: bool = False  # AdamW, or `adam_w_mode`
    maximize: bool = False
    bias_correction: bool = True


def table_of(pieces: Iterable[Piece]) -> torch.Tensor:
    """One row for each piece. The table stays on the host, whatever the device."""
    return torch.tensor(list(pieces), dtype=torch.int64, device="cpu").view(-1, len(Piece._fields))


def moments_like(master: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Two zeroed moments for a contiguous master.

    On a CPU each starts elsewhere in its page. Otherwise the three compete for one set of the cache, which can halve
    the kernel's speed.
    """

    def staggered(distance: int) -> torch.Tensor:
        if not master.is_cpu or master.nbytes < 256 * _PAGE:
            return torch.zeros_like(master)
        memory = master.new_zeros(master.numel() + _PAGE // master.itemsize)
        start = (master.data_ptr() + distance - memory.data_ptr()) % _PAGE // master.itemsize
        moment = memory[start : start + master.numel()].view(master.shape)
        return moment.data  # a view would keep its base when the swapper takes its data away

    return staggered(1344), staggered(2688)


@torch.no_grad()
def adam(
    table: torch.Tensor,
    steps: torch.Tensor,
    masters: list[torch.Tensor],
    exp_avgs: list[torch.Tensor],
    exp_avg_sqs: list[torch.Tensor],
    grads: list[torch.Tensor],
    weights: list[torch.Tensor],
    factor: float | torch.Tensor,
    options: AdamOptions,
    *,
    take_written: bool = True,
) -> None:
    """Steps each piece with its gradient times `factor`, and writes its weight, if it has one.

    `steps` holds, on the host, each piece's step count including this step. A piece whose count is 0 is skipped.
    With `take_written`, an element whose weight is not its rounded master starts from the weight. Without it the
    weights are only written, and may be the gradients' own memory.
    """
    grads = [grad.reshape(-1) for grad in grads]
    with (
        _flat(masters) as masters,
        _flat(exp_avgs) as exp_avgs,
        _flat(exp_avg_sqs) as exp_avg_sqs,
        _flat(weights) as weights,
    ):
        for step, batch in _batches(table, steps.tolist(), weights):
            grad = torch.cat([grads[p.grad].narrow(0, p.grad_offset, p.numel) for p in batch]).float().mul_(factor)
            with (
                _joined(_states(masters, batch)) as master,
                _joined(_states(exp_avgs, batch)) as exp_avg,
                _joined(_states(exp_avg_sqs, batch)) as exp_avg_sq,
            ):
                if (views := _weights(weights, batch)) and take_written:
                    _take(master, torch.cat(views))
                _step(master, exp_avg, exp_avg_sq, grad, step, options)
                if views:
                    copy_each(views, master.split([piece.numel for piece in batch]))


@torch.no_grad()
def take_written(table: torch.Tensor, masters: list[torch.Tensor], weights: list[torch.Tensor]) -> None:
    """Copies each element of a weight that is not its rounded master. The others keep their fp32 digits."""
    weights = [weight.reshape(-1) for weight in weights]
    with _flat(masters) as masters:
        for _, batch in _batches(table, [1] * len(table), weights):
            if views := _weights(weights, batch):
                with _joined(_states(masters, batch)) as master:
                    _take(master, torch.cat(views))


def _take(master: torch.Tensor, weight: torch.Tensor) -> None:
    torch.where(master.to(weight.dtype) == weight, master, weight, out=master)


def _step(
    master: torch.Tensor,
    exp_avg: torch.Tensor,
    exp_avg_sq: torch.Tensor,
    grad: torch.Tensor,
    step: float,
    options: AdamOptions,
) -> None:
    lr, beta1, beta2, eps, weight_decay, decoupled, maximize, bias_correction = options
    if maximize:
        grad.neg_()
    if weight_decay and decoupled:
        master.mul_(1 - lr * weight_decay)
    elif weight_decay:
        grad.add_(master, alpha=weight_decay)
    exp_avg.lerp_(grad, 1 - beta1)
    exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    first, second = (1 - beta1**step, 1 - beta2**step) if bias_correction else (1.0, 1.0)
    master.addcdiv_(exp_avg, torch.sqrt(exp_avg_sq, out=grad).div_(second**0.5).add_(eps), value=-lr / first)


def _batches(
    table: torch.Tensor, steps: Sequence[float], weights: list[torch.Tensor]
) -> Iterator[tuple[float, list[Piece]]]:
    """Large pieces cut up, and small ones with one step count and one kind of weight put together."""
    alike: dict[tuple[float, torch.dtype | None], list[Piece]] = {}
    for piece, step in zip(itertools.starmap(Piece, table.tolist()), steps, strict=True):
        for start in range(0, piece.numel if step else 0, _BATCH):
            numel, master, master_offset, grad, grad_offset, weight, weight_offset = piece
            size = min(_BATCH, numel - start)
            part = Piece(size, master, master_offset + start, grad, grad_offset + start, weight, weight_offset + start)
            alike.setdefault((step, None if weight == ABSENT else weights[weight].dtype), []).append(part)
    for (step, _), parts in alike.items():
        batch: list[Piece] = []
        size = 0
        for part in parts:
            if size + part.numel > _BATCH:
                yield step, batch
                batch, size = [], 0
            batch.append(part)
            size += part.numel
        yield step, batch


def _states(tensors: list[torch.Tensor], batch: list[Piece]) -> list[torch.Tensor]:
    return [tensors[piece.master].narrow(0, piece.master_offset, piece.numel) for piece in batch]


def _weights(tensors: list[torch.Tensor], batch: list[Piece]) -> list[torch.Tensor]:
    return [tensors[p.weight].narrow(0, p.weight_offset, p.numel) for p in batch if p.weight != ABSENT]


@contextlib.contextmanager
def _joined(views: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    """The views as one tensor, to be edited."""
    if len(views) == 1:
        yield views[0]
        return
    yield (joined := torch.cat(views))
    copy_each(views, joined.split([view.numel() for view in views]))


@contextlib.contextmanager
def _flat(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """The tensors in one dimension, to be edited."""
    yield (flats := [tensor.contiguous().view(-1) for tensor in tensors])
    for tensor, flat in zip(tensors, flats, strict=True):
        if not tensor.is_contiguous():
            tensor.copy_(flat.view(tensor.shape))
