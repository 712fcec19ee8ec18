"""The public operators and the engine's own kernels, against expectations written out in plain torch."""

import dataclasses
import itertools
import math
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from deepspeed_ext import DeepSpeedExtError, ops
from deepspeed_ext.ops import kernels, reference, self_check

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
DTYPE_PAIRS = list(itertools.product(DTYPES, repeat=2))
# Both sides of a pack, a CUDA tile and a CPU tile, and an empty tensor last.
SIZES = [1, 7, 8, 9, 0, 255, 8191, 8192, 8193, 32767, 32769, 70001, 0]


def noise(sizes, dtype, device, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(size, generator=generator).to(device, dtype) for size in sizes]


def expected_flat(tensors, rows, scale, dtype):
    blocks = []
    for tensor in tensors:
        block = tensor.new_zeros(rows * math.ceil(tensor.numel() / rows), dtype=dtype)
        block[: tensor.numel()] = (tensor.float() * scale).to(dtype).reshape(-1)
        blocks.append(block.view(rows, block.numel() // rows))
    return torch.cat(blocks, dim=1).reshape(-1)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def check_flatten(tensors, rows, scale, dtype):
    expected = expected_flat(tensors, rows, scale, dtype)
    out = torch.full_like(expected, 7)
    assert ops.flatten(tensors, out, rows, scale) is out
    assert_same(out, expected)


def check_unflatten(flat, tensors, scale, accumulate):
    pieces = (flat.float() * scale).split([tensor.numel() for tensor in tensors])
    expected = [
        (piece.view(tensor.shape) + tensor.float() if accumulate else piece.view(tensor.shape)).to(tensor.dtype)
        for piece, tensor in zip(pieces, tensors, strict=True)
    ]
    ops.unflatten(flat, tensors, scale, accumulate)
    assert_same(tensors, expected)


@pytest.mark.parametrize("rows", [1, 2, 3, 64])
@pytest.mark.parametrize(("source", "target"), DTYPE_PAIRS)
def test_flatten(device, source, target, rows):
    check_flatten(noise(SIZES, source, device), rows, 1 / 3, target)


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize(("source", "target"), DTYPE_PAIRS)
def test_unflatten(device, source, target, accumulate):
    check_unflatten(noise([sum(SIZES)], source, device)[0], noise(SIZES, target, device, 1), 0.3, accumulate)


@pytest.mark.parametrize(("source", "target"), DTYPE_PAIRS)
def test_every_16_bit_value_and_rounding_tie(device, source, target):
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int32, device=device)
    if source == torch.float32:
        low_bits = (0, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF)
        values = torch.cat([(patterns << 16) | low for low in low_bits]).view(torch.float32)
    else:
        values = patterns.to(torch.int16).view(source)
    for scale in (1.0, 0.5, 1000.0):
        check_flatten([values], 1, scale, target)


@pytest.mark.parametrize("wanted", ["native", "torch"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_plain_move_keeps_every_bit(device, dtype, wanted):
    chosen = kernels.kernels_for(device, wanted)
    words = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).repeat_interleave(2)
    tensors = list(words.view(dtype).split_with_sizes([3, words.view(dtype).numel() - 5, 2]))
    flat = tensors[0].new_empty(3 * sum(math.ceil(tensor.numel() / 3) for tensor in tensors))
    chosen.flatten(tensors, flat, 3, 1.0, None)
    restored = [torch.zeros_like(tensor) for tensor in tensors]
    chosen.unflatten(flat, restored, 3, 1.0, False)
    assert torch.equal(torch.cat([tensor.view(torch.int16) for tensor in restored]), words)


def test_padding_is_zero_whatever_the_scale(device):
    check_flatten(noise([5, 1], torch.float32, device), 4, math.inf, torch.float32)


def test_thousands_of_tensors(device):
    sizes = [i % 37 for i in range(3000)]
    check_flatten(noise(sizes, torch.bfloat16, device), 3, 0.5, torch.float32)
    check_unflatten(noise([sum(sizes)], torch.float32, device)[0], noise(sizes, torch.float16, device), 2.0, True)


def test_no_tensors(device):
    assert ops.flatten([], torch.empty(0, device=device), 4).numel() == 0
    ops.unflatten(torch.empty(0, device=device), [])


def awkward_tensor(rng, device):
    shape = rng.choice([(), (0, 8), (8, 0), (rng.randint(1, 300),), (rng.randint(1, 40), rng.randint(1, 40))])
    offset, step = rng.randint(0, 9), rng.choice([1, 1, 2])
    (base,) = noise([offset + step * math.prod(shape)], rng.choice(DTYPES), device, rng.randrange(999))
    tensor = base[offset::step].view(shape)
    return tensor.t() if tensor.dim() == 2 and rng.random() < 0.5 else tensor


@pytest.mark.parametrize("seed", range(40))
def test_unaligned_strided_and_mixed_tensors(device, seed):
    rng = random.Random(seed)
    tensors = [awkward_tensor(rng, device) for _ in range(rng.randint(1, 12))]
    check_flatten(tensors, rng.randint(1, 5), rng.uniform(-2, 2), rng.choice(DTYPES))
    total, offset, step = sum(tensor.numel() for tensor in tensors), rng.randint(0, 9), rng.choice([1, 1, 3])
    flat = noise([offset + step * total], rng.choice(DTYPES), device)[0][offset::step]
    check_unflatten(flat, tensors, rng.uniform(-2, 2), rng.random() < 0.5)


def test_parameters_are_written_and_autograd_is_told(device):
    weight = torch.nn.Parameter(torch.ones(4, device=device))
    loss = weight.square().sum()
    ops.unflatten(torch.arange(4.0, device=device), [weight])
    assert weight.tolist() == [0, 1, 2, 3] and weight.is_leaf
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_threads_do_not_change_values_or_sums():
    native = kernels.kernels_for(torch.device("cpu"), "native")
    tensors = noise([300001, 5, 200000], torch.float32, "cpu")
    results, threads_before = [], torch.get_num_threads()
    for threads in (1, 3):
        torch.set_num_threads(threads)
        out, squares = torch.empty(500008), torch.zeros(3, dtype=torch.float64)
        native.flatten(tensors, out, 2, 0.5, squares)
        results.append((out, squares))
    torch.set_num_threads(threads_before)
    assert_same(*results)


@pytest.mark.parametrize("wanted", ["native", "torch"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_measure(device, dtype, wanted, monkeypatch):
    monkeypatch.setattr(reference, "_PIECE", 7000)
    clean, spoiled = noise([40001, 40001], dtype, device)
    clean[::4] = 0
    spoiled[[3, 9000, 40000]] = torch.tensor([math.nan, -math.inf, math.nan], dtype=dtype, device=device)
    huge = torch.full((100,), torch.finfo(dtype).max, dtype=dtype, device=device)
    table = torch.zeros(3, 5, dtype=torch.float64, device=device)
    kernels.kernels_for(device, wanted).measure([clean, spoiled, huge], table)
    wide = clean.double()
    assert table[0].tolist() == pytest.approx(
        [wide.square().sum().item(), wide.sum().item(), wide.abs().max().item(), (wide == 0).sum().item(), 0]
    )
    assert table[1, 0].isnan() and table[1, 4] == 3
    assert table[2].isfinite().all() and table[2, 4] == 0


def test_self_check_passes_and_notices_a_wrong_kernel(device):
    native = kernels.kernels_for(device, "native")
    assert self_check.find_difference(native, device) is None

    def forgets_scale(flat, tensors, rows, scale, accumulate):
        native.unflatten(flat, tensors, rows, 1.0, accumulate)

    wrong = dataclasses.replace(native, unflatten=forgets_scale)
    assert "unflatten" in self_check.find_difference(wrong, device)


def test_autograd_notices_what_unflatten_has_overwritten(device):
    class Quiet(torch.Tensor):
        __torch_function__ = torch.nn.Parameter.__torch_function__

    weight = torch.ones(2, device=device, requires_grad=True)
    tensors = [torch.ones(2, device=device), torch.ones(2, device=device).as_subclass(Quiet)]
    losses = [(weight * tensor).sum() for tensor in tensors]
    ops.unflatten(torch.arange(4.0, device=device), tensors)
    assert [tensor.tolist() for tensor in tensors] == [[0, 1], [2, 3]]
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    with torch.inference_mode():  # whose tensors have no version
        ops.unflatten(torch.ones(2, device=device), [made := torch.zeros(2, device=device)])
    assert made.tolist() == [1, 1]


def test_plain_tensors_skip_the_dispatcher_unless_something_watches(device):
    native = kernels.kernels_for(device, "native")
    assert native.flatten is not torch.ops.deepspeed_ext.flatten.default
    values, out, seen = torch.ones(3, device=device), torch.empty(3, device=device), []

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append("mode")
            return operator(*args)

    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append("subclass")

    with Mode():
        native.flatten([values], out, 1, 2.0, None)
    native.flatten([values.as_subclass(Subclass)], out, 1, 3.0, None)
    assert seen == ["mode", "subclass"] and out.tolist() == [2] * 3
    with torch.profiler.profile() as profile:
        native.flatten([values], out, 1, 1.0, None)
    assert "deepspeed_ext::flatten" in {event.name for event in profile.events()}
    native.flatten([torch.tensor([2j], device=device).conj().imag], out[:1], 1, 1.0, None)  # negated lazily
    assert out[0] == -2


def test_a_freed_storage_is_refused(device):
    tensor = torch.ones(8, device=device)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        kernels.kernels_for(device, "native").flatten([tensor], torch.empty(8, device=device), 1, 1.0, None)


BAD_CALLS = {
    "must have shape": lambda a, b, out: ops.flatten([a, b], out[:-1]),
    r"must have shape \(12,\)": lambda a, b, out: ops.flatten([a, b], out, world_size=3),
    r"not \(2, 5\)": lambda a, b, out: ops.flatten([a, b], out.view(2, 5)),
    r"flat must have shape \(5,\)": lambda a, b, out: ops.unflatten(out, [a]),
    "world_size": lambda a, b, out: ops.flatten([a, b], out, world_size=0),
    "an integer": lambda a, b, out: ops.flatten([a, b], out, world_size=1.5),
    "scale must be a number": lambda a, b, out: ops.flatten([a, b], out, scale="2"),
    "not torch.int64": lambda a, b, out: ops.unflatten(out, [a, b.long()]),
    "not torch.float64": lambda a, b, out: ops.flatten([a, b.double()], out),
    "must be a tensor, not a NoneType": lambda a, b, out: ops.unflatten(out, [a, None]),
    "a list of tensors": lambda a, b, out: ops.flatten(a, out),
    "is on meta": lambda a, b, out: ops.flatten([a, b.to("meta")], out),
    "must be dense": lambda a, b, out: ops.flatten([a, b.to_sparse()], out),
    "expanded": lambda a, b, out: ops.unflatten(out, [a, b[:1].expand(5)]),
    "overlap": lambda a, b, out: ops.flatten([a, out[:5]], out),
    "overlap in memory": lambda a, b, out: ops.unflatten(out, [a, a], accumulate=True),
}


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments_raise_before_any_write(device, message, native, monkeypatch):
    if not native:
        monkeypatch.setattr(ops, "kernels_for", lambda device: kernels.TORCH_KERNELS)
    operands = noise([5, 5, 10], torch.float32, device)
    before = [tensor.clone() for tensor in operands]
    with pytest.raises(DeepSpeedExtError, match=message):
        BAD_CALLS[message](*operands)
    assert_same(operands, before)


@pytest.mark.slow
@pytest.mark.long
def test_offsets_beyond_32_bits(device):
    rows, chunk = 2, 2**30 + 2**14
    # Untouched pages of a CPU tensor cost nothing, so only the result takes memory.
    tensor = torch.empty(rows * chunk - 1, dtype=torch.bfloat16, device=device)
    tensor[-1000:] = 3
    out = torch.empty(rows * (chunk + 1), dtype=torch.bfloat16, device=device)
    ops.flatten([tensor, tensor.new_tensor([5, 7])], out, rows, 2.0)
    assert out[-1002:].tolist() == [6] * 1000 + [0, 14]
    assert out[chunk] == 10


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU: the CUDA kernels were not run")
def test_runs_on_the_current_stream_without_synchronising():
    source, out = torch.zeros(1 << 20, device="cuda"), torch.empty(1 << 20, device="cuda")
    ops.flatten([source], out)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(1 << 30)
        source.fill_(2)
        ops.flatten([source], out)
        assert not stream.query()
    stream.synchronize()
    assert (out == 2).all()
