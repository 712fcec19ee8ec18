"""Where each operation puts the samples of an operand.

A rule takes the call, an operand with its rows, and an output. It returns the output's dimension that holds those
samples, or else `Scattered` or `Mixed`. An operation that is not listed here mixes the samples.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from .._torch import operator_arguments
from .calls import Call
from .rows import Mixed, Rows, Scattered

Place: TypeAlias = int | Rows | type[Scattered] | type[Mixed]
Rule: TypeAlias = Callable[[Call, torch.Tensor, Rows, torch.Tensor], Place]

RECURRENT = frozenset("lstm gru rnn_tanh rnn_relu".split())
# These work along their `dim` argument, and treat each index of the other dimensions separately.
_ALONG = frozenset(
    """sum nansum mean prod amax amin aminmax max min argmax argmin all any std var std_mean var_mean median nanmedian
    mode kthvalue norm linalg_vector_norm logsumexp count_nonzero softmax log_softmax safe_softmax cumsum cumprod cummax
    cummin logcumsumexp sort argsort topk glu flip roll fft_r2c fft_c2r fft_c2c linalg_cross slice_scatter
    split_with_sizes_copy unsafe_split unsafe_chunk""".split()
)


def pointwise(call: Call, operand: torch.Tensor, rows: Rows, output: torch.Tensor) -> Place:
    return rows.dim + output.ndim - operand.ndim


def _reshape(call: Call, operand: torch.Tensor, rows: Rows, output: torch.Tensor) -> Place:
    return rows.reshaped(operand.shape, output.shape) or Scattered


def _leading(trailing: int | None) -> Rule:
    """For operations on each item of a batch. An item has `trailing` dimensions, or else all but the first."""

    def rule(call: Call, operand: torch.Tensor, rows: Rows, output: torch.Tensor) -> Place:
        return rows.dim if rows.dim < (1 if trailing is None else operand.ndim - trailing) else Mixed

    return rule


def _layer(trailing: Callable[[Call], int]) -> Rule:
    """For a layer that works on the last dimensions of its input, with weights that all samples share."""

    def rule(call: Call, operand: torch.Tensor, rows: Rows, output: torch.Tensor) -> Place:
        is_input = operand is call.argument(0, "input")
        return rows.dim if is_input and rows.dim < operand.ndim - trailing(call) else Mixed

    return rule


def _attention(call: Call, operand: torch.Tensor, rows: Rows, output: torch.Tensor) -> Place:
    return pointwise(call, operand, rows, output) if rows.dim < operand.ndim - 2 else Mixed


def _product(call: Call, operand: torch.Tensor, rows: Rows, output: torch.Tensor) -> Place:
    left, right = call.args[-2:]
    if operand is not left and operand is not right:
        return pointwise(call, operand, rows, output)
    if operand is left and rows.dim == left.ndim - 1:
        return Mixed
    return Mixed if operand is right and rows.dim == max(right.ndim - 2, 0) else rows.dim


def _embedding(call: Call, operand: torch.Tensor, rows: Rows, output: torch.Tensor) -> Place:
    return Scattered if operand.is_floating_point() else rows.dim


def _embedding_bag(call: Call, operand: torch.Tensor, rows: Rows, output: torch.Tensor) -> Place:
    """A bag may take any rows of the table, which `torch` gets as its first argument and `F` as its second."""
    if operand.is_floating_point() and any(operand is each for each in (*call.args[:2], call.kwargs.get("weight"))):
        return Mixed
    return 0 if operand.ndim == 2 and not rows.dim else Scattered


def _recurrent(call: Call, operand: torch.Tensor, rows: Rows, output: torch.Tensor) -> Place:
    if call.args[0].ndim != 3:
        return Scattered  # packed
    dim = 0 if call.argument(8, "batch_first") else 1
    return dim if rows.dim == (dim if operand is call.args[0] else 1) else Mixed


def _cat(call: Call, operand: torch.Tensor, rows: Rows, output: torch.Tensor) -> Place:
    if call.argument(1, "dim", call.kwargs.get("axis", 0)) % output.ndim != rows.dim:
        return rows.dim
    lengths = [part.shape[rows.dim] for part in call.argument(0, "tensors") if part.numel()]
    return Scattered if any(length % (rows.run * rows.batch.size) for length in lengths) else rows


def _stack(call: Call, operand: torch.Tensor, rows: Rows, output: torch.Tensor) -> Place:
    return rows.dim + (call.argument(1, "dim", 0) % output.ndim <= rows.dim)


def _repeat(call: Call, operand: torch.Tensor, rows: Rows, output: torch.Tensor) -> Place:
    return rows._replace(dim=rows.dim + output.ndim - operand.ndim)


def _pad(call: Call, operand: torch.Tensor, rows: Rows, output: torch.Tensor) -> Place:
    start = 2 * (operand.ndim - 1 - rows.dim)
    return Scattered if any(call.args[1][start : start + 2]) else rows.dim


def _index(call: Call, operand: torch.Tensor, rows: Rows, output: torch.Tensor) -> Place:
    source, indices = call.args[0], by_dimension(call.args[1])
    indexed = [dim for dim, index in enumerate(indices) if index is not None]
    start = indexed[0] if indexed[-1] - indexed[0] + 1 == len(indexed) else 0
    block = output.ndim - source.ndim + len(indexed)  # the dimensions that the indices broadcast to
    if operand is not source:
        return Scattered if operand.dtype == torch.bool else start + block - operand.ndim + rows.dim
    if rows.dim not in indexed:
        place = rows.dim - sum(dim < rows.dim for dim in indexed)
        return place + block * (place >= start)
    index = indices[rows.dim]
    if not _keeps_order(index, source.shape[rows.dim]):
        return Scattered
    return start + block - index.ndim + index.shape.index(index.numel())


def _index_put(call: Call, operand: torch.Tensor, rows: Rows, output: torch.Tensor) -> Place:
    """The target says where the samples are. Rows that are put elsewhere than they were end that."""
    if operand is call.args[0]:
        return rows.dim
    first = by_dimension(call.args[1])[0]
    if operand is call.args[2] and first is not None and not _keeps_order(first, output.shape[0]):
        return Scattered if first.dtype == torch.bool else Mixed
    return Scattered


def by_dimension(indices: list[Any]) -> list[Any]:
    return [i for i in indices for _ in range(i.ndim if i is not None and i.dtype == torch.bool else 1)]


def _keeps_order(index: torch.Tensor, length: int) -> bool:
    if index.dtype == torch.bool or index.numel() != length or length not in index.shape:
        return False
    return torch.equal(index.flatten(), torch.arange(length, device=index.device, dtype=index.dtype))


def _select(call: Call, operand: torch.Tensor, rows: Rows, output: torch.Tensor) -> Place:
    source, dim, index = call.args[:3]
    dim %= source.ndim
    if operand is index:
        return dim if call.name == "index_select" else rows.dim
    return Scattered if rows.dim == dim else rows.dim


def _scatter(call: Call, operand: torch.Tensor, rows: Rows, output: torch.Tensor) -> Place:
    target, dim, index = call.args[:3]
    dim %= target.ndim
    if operand is target:
        return rows.dim
    if operand is index and (call.name.startswith("index") or rows.dim == dim):
        return Scattered
    return Mixed if rows.dim == dim else rows.dim


def _masked_scatter(call: Call, operand: torch.Tensor, rows: Rows, output: torch.Tensor) -> Place:
    """Images go among the tokens so. They are rows only if every sample takes its own."""
    if operand is not call.args[2]:
        return pointwise(call, operand, rows, output)
    size = rows.batch.size
    if rows.dim or operand.shape[0] != size * rows.run or output.shape[0] != size:
        return Mixed
    counts = call.args[1].expand(output.shape).reshape(size, -1).sum(1)
    return Rows(rows.batch, 0, 1) if bool((counts == operand.numel() // size).all()) else Mixed


def _loss(call: Call, operand: torch.Tensor, rows: Rows, output: torch.Tensor) -> Place:
    return 0 if output.ndim and not rows.dim else Mixed


def _along(position: int, name: str, default: Any) -> Rule:
    """For operators with a `dim` argument: reductions, scans, softmax, sorting."""

    def rule(call: Call, operand: torch.Tensor, rows: Rows, output: torch.Tensor) -> Place:
        given = call.argument(position, name, call.kwargs.get("axis", default))
        dims = {dim % operand.ndim for dim in ([given] if isinstance(given, int) else given or range(operand.ndim))}
        if rows.dim in dims:
            return Mixed
        if output.ndim == operand.ndim:
            return rows.dim
        return rows.dim - sum(dim < rows.dim for dim in dims) if output.ndim == operand.ndim - len(dims) else Scattered

    return rule


def _unknown(call: Call, operand: torch.Tensor, rows: Rows, output: torch.Tensor) -> Place:
    return Mixed


def _custom(call: Call, operand: torch.Tensor, rows: Rows, output: torch.Tensor) -> Place:
    """Another library's kernel, such as flash attention, is taken to keep its first dimension."""
    return Mixed if rows.dim else 0


def _first_operand(call: Call, operand: torch.Tensor, rows: Rows, output: torch.Tensor) -> Place:
    return 0 if operand is call.args[0] and not rows.dim else Mixed


def _last_operand(call: Call, operand: torch.Tensor, rows: Rows, output: torch.Tensor) -> Place:
    """For a search of each value in a table that all share."""
    return rows.dim if operand is call.args[call.name == "searchsorted"] else Mixed


def _named(rule: Rule, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


# Functions that are so common, or decompose so oddly, that their operators are not looked at.
FUNCTIONS: dict[str, Rule] = {
    **_named(pointwise, "add sub rsub mul div truediv rdiv neg pow rsqrt sqrt exp tanh sigmoid relu gelu silu dropout"),
    **_named(pointwise, "to float half bfloat16 type_as contiguous clone masked_fill"),
    **_named(_reshape, "reshape reshape_as flatten"),
    **dict.fromkeys(RECURRENT, _recurrent),
    **_named(_leading(None), "batch_norm instance_norm group_norm"),
    "cat": _cat,
    "mean": _along(1, "dim", None),
    "linear": _layer(lambda call: 1),
    "layer_norm": _layer(lambda call: len(call.argument(1, "normalized_shape"))),
    "rms_norm": _layer(lambda call: len(call.argument(1, "normalized_shape"))),
    "scaled_dot_product_attention": _attention,
    "embedding_bag": _embedding_bag,
}

_OPERATORS: dict[str, Rule] = {
    **_named(pointwise, "to_copy copy clone fill zero native_dropout bernoulli normal uniform tril triu prelu_kernel"),
    **_named(pointwise, "masked_fill hardswish hardsigmoid log_sigmoid_forward floor_divide complex polar isin"),
    **_named(pointwise, "mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits"),
    **_named(_product, "mm addmm bmm baddbmm mv addmv dot"),
    **_named(_select, "index_select gather"),
    **_named(_scatter, "scatter scatter_add scatter_reduce index_add index_copy index_fill index_reduce"),
    **_named(_index, "index unsafe_index"),
    **_named(_loss, "nll_loss_forward nll_loss2d_forward ctc_loss"),
    **_named(_leading(None), "native_group_norm grid_sampler_2d grid_sampler_3d cudnn_grid_sampler multinomial"),
    **_named(_leading(None), "thnn_fused_lstm_cell thnn_fused_gru_cell trilinear"),
    **_named(_leading(3), "im2col pixel_shuffle pixel_unshuffle channel_shuffle"),
    **_named(_leading(2), "col2im"),
    "convolution": _layer(lambda call: call.args[0].ndim - 1),
    **_named(_leading(2), "linalg_inv_ex linalg_cholesky_ex linalg_det linalg_slogdet linalg_eigh linalg_svd"),
    **_named(_leading(2), "linalg_qr linalg_solve_ex linalg_solve_triangular linalg_matrix_exp cdist_forward"),
    **_named(_leading(1), "native_layer_norm diag_embed"),
    **_named(_last_operand, "bucketize searchsorted"),
    **_named(_first_operand, "grouped_mm affine_grid_generator"),
    **_named(_reshape, "unsafe_view"),
    "embedding": _embedding,
    "cat": _cat,
    "stack": _stack,
    "repeat": _repeat,
    "index_put": _index_put,
    "masked_scatter": _masked_scatter,
}


@functools.cache
def rule_for_operator(operator: Any, name: str) -> Rule:
    if operator.namespace != "aten":
        return _custom
    if name in _OPERATORS:
        return _OPERATORS[name]
    if torch.Tag.pointwise in operator.tags or name.endswith("like"):
        return pointwise
    if name.startswith("scaled_dot_product"):  # the fused kernels, which older torch shows in place of the function
        return _attention
    if "_pad" in name and name.endswith("d") and "packed" not in name:
        return _pad
    if "pool" in name or "upsample" in name:
        return _leading(3 if "3d" in name else 1 if "1d" in name else 2)
    for position, argument in enumerate(operator_arguments(operator)):
        if argument.name in ("dim", "dims") and name in _ALONG:
            return _along(position, argument.name, argument.default_value)
    return _unknown
