"""Each routine gives exactly what PyTorch gives, for any dtypes and strides."""

import itertools
import math
import operator
from dataclasses import replace
from functools import cache

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from collectors.builder import Builder
from collectors.cpu.launcher import CpuLauncher
from collectors.targets import find_targets
from costmodel.graphs.graph import Buffer
from costmodel.graphs.node_builder import NotCovered
from costmodel.graphs.routines.interface import Strided
from costmodel.graphs.routines.loops import DTYPES
from costmodel.graphs.routines.registry import UPDATES, WRITERS

aten = torch.ops.aten

INTEGERS = [dtype for dtype in DTYPES if not dtype.is_floating_point and dtype != torch.bool]
REALS = [dtype for dtype in DTYPES if dtype.is_floating_point]
SPECIAL_REALS = [0.0, -0.0, math.inf, -math.inf, math.nan, 1e-7, 65519.0, 65520.0, 1e-40, 3e38]
THREADS = 3  # so that shares are uneven
POISON = 0x5A


@cache
def binary(source):
    return Builder().require(source)


def run_routine(name, result, *arguments, **keywords):
    """Writes `result`, and returns whether the routine found a fault."""
    addresses = {}

    def strided(tensor):
        buffer = Buffer((tensor.numel(),), tensor.dtype, tensor.device, static=False)
        addresses[buffer] = tensor.untyped_storage().data_ptr()
        return Strided(buffer, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())

    device = replace(find_targets("cpu")[0].device, units=THREADS)
    call = WRITERS[name](device, *tree_map_only(torch.Tensor, strided, (result, *arguments)), **keywords)
    (step,) = call.program.steps
    fault = torch.zeros(1, dtype=torch.int32)
    launcher = CpuLauncher(binary(step.source), step.launch)
    launcher.bind([addresses[buffer] for buffer in call.buffers], lambda _: fault.data_ptr(), 0)()
    return bool(fault)


class Compared(TorchDispatchMode):
    """Runs the routine beside each call that has one, and notes which were covered."""

    def __init__(self):
        super().__init__()
        self.covered = []
        self.left = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        expected = function(*arguments, **keywords)
        name = function.__name__.partition(".")[0]
        if name not in WRITERS or name.startswith(("empty", "new_empty")):
            return expected
        result = torch.empty_strided(expected.shape, expected.stride(), dtype=expected.dtype)
        result.untyped_storage().fill_(POISON)
        try:
            assert not run_routine(name, result, *arguments, **keywords)
        except NotCovered:
            self.left.append(name)
            return expected
        self.covered.append(name)
        rounds_otherwise = name in ("sin", "cos", "log")
        rtol = 2 * torch.finfo(result.dtype).eps if rounds_otherwise else 0
        if rounds_otherwise or not torch.equal(result, expected):
            described = f"{function}{arguments}"
            torch.testing.assert_close(
                result, expected, rtol=rtol, atol=0, equal_nan=True, msg=lambda text: f"{text}\n{described}"
            )
        return expected


def check(function, *arguments, **keywords):
    with Compared() as compared:
        function(*arguments, **keywords)
    assert compared.covered and not compared.left


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def sample(dtype, *shape):
    """Small values mixed with extreme ones, with the axes in a random order and gaps between some values."""
    count = math.prod(shape)
    if dtype.is_floating_point:
        usual = (torch.randn(count, dtype=torch.float64) * 4).to(dtype)
        special = torch.tensor(SPECIAL_REALS, dtype=torch.float64).to(dtype)
    elif dtype == torch.bool:
        usual = torch.rand(count) < 0.5
        special = torch.tensor([False])
    else:
        usual = torch.randint(-5, 6, (count,)).to(dtype)
        special = torch.tensor([torch.iinfo(dtype).min, torch.iinfo(dtype).max], dtype=dtype)
    values = torch.where(torch.rand(count) < 0.7, usual, special[torch.randint(len(special), (count,))])
    strides = [0] * len(shape)
    stride = int(torch.randint(1, 3, ()))
    for axis in torch.randperm(len(shape)).tolist():
        strides[axis] = stride
        stride *= shape[axis] + int(torch.randint(2, ()))
    return torch.zeros(stride + 1, dtype=dtype).as_strided(shape, strides, 1).copy_(values.view(shape))


@pytest.mark.parametrize("source", DTYPES)
def test_casts(source):
    for target, shape in itertools.product(DTYPES, [(), (0, 3), (3, 300)]):
        x = sample(source, *shape)
        if source.is_floating_point and target in INTEGERS:  # C leaves the others undefined
            x = x.nan_to_num(0).clamp(0 if target == torch.uint8 else -100, 100)
        check(aten._to_copy, x, dtype=target, memory_format=torch.contiguous_format)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_real_converts_and_rounds(dtype):
    every = torch.arange(1 << 16).to(torch.int16).view(dtype)
    check(every.float)
    bits = every.float().view(torch.int32)
    half_step = 1 << (12 if dtype == torch.float16 else 15)
    for change in (0, half_step - 1, half_step, half_step + 1):
        check((bits + change).view(torch.float32).to, dtype)
    check((torch.arange(4096) * 2.0**-26).to, dtype)


@pytest.mark.parametrize(
    "function",
    [operator.add, operator.mul, operator.truediv, operator.eq, operator.ne, operator.lt, operator.le, operator.gt,
     operator.ge],
)  # fmt: skip
def test_promotion_among_tensors_and_numbers(function):
    for left in DTYPES:
        x = sample(left, 3, 1, 17)
        for right in DTYPES:
            check(function, x, sample(right, 2, 17))
            check(function, x, sample(right))
        for number in (True, -3, 100, 0.1, -math.inf):
            check(function, x, number)


@pytest.mark.parametrize("dtype", INTEGERS + REALS)
def test_arithmetic(dtype):
    a = sample(dtype, 5, 60)
    b = sample(dtype, 5, 60)
    for function in (torch.sub, torch.minimum, torch.maximum, torch.logical_and, torch.logical_or, torch.logical_xor):
        check(function, a, b)
    for function in (torch.neg, torch.abs, torch.isnan, torch.logical_not, lambda x: 1 - x, lambda x: 0.3 - x):
        check(function, a)
    check(a.clamp, 1, 3)
    check(a.clamp, 3, 1)
    check(a.clamp, max=b)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_division_and_bits(dtype):
    a = sample(dtype, 400)
    b = sample(dtype, 400)
    b[(b == 0) | ((b == -1) & (a == torch.iinfo(dtype).min))] = 3
    for function in (operator.floordiv, operator.mod, operator.and_, operator.or_, operator.xor):
        check(function, a, b)
        check(function, a, 7)
    check(torch.div, a, b, rounding_mode="trunc")
    check(operator.invert, a)
    check(lambda: ~(a > 0) & (b > 0) | (a == b) ^ True)
    assert run_routine("floor_divide", torch.empty_like(a), a, 0)


def test_dividing_the_lowest_integer_by_minus_one_wraps():
    lowest = torch.tensor([torch.iinfo(torch.int64).min])
    result = torch.zeros_like(lowest)
    assert not run_routine("floor_divide", result, lowest, -1) and result == lowest


@pytest.mark.parametrize("function", [torch.sin, torch.cos, torch.log])
def test_functions_are_accurate_for_large_arguments(function):
    check(function, torch.logspace(-10, 20, 3000))
    for dtype in (*REALS, torch.int64):
        check(function, sample(dtype, 50))


@pytest.mark.parametrize("dtype", DTYPES)
def test_selections_and_fills(dtype):
    x = sample(dtype, 2, 5, 7)
    mask = sample(torch.bool, 5, 1)
    check(torch.where, mask, x, sample(torch.float32))
    check(torch.where, mask, sample(torch.int16, 7), x)
    check(x.masked_fill, mask, 1)
    for diagonal in (-9, -1, 0, 2):
        check(x.tril, diagonal)
        check(x.triu, diagonal)
    check(lambda: (x.new_ones(()), x.new_full((3,), 1.5), torch.zeros_like(x), torch.full((2, 0), 1, dtype=dtype)))


def test_ranges():
    for limits, dtype in itertools.product(
        [(0,), (700,), (3, 9), (9, -4, -3), (2.0, 9.0, 2.0)], INTEGERS[3:] + REALS[2:]
    ):
        check(torch.arange, *limits, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.int64])
def test_copies(dtype):
    for shape in [(2, 3, 9, 7), (1, 70, 5, 27), (3, 130, 10, 10)]:
        image = sample(dtype, *shape).contiguous()
        check(lambda x: x.contiguous(memory_format=torch.channels_last).contiguous(), image)
    x = sample(dtype, 3, 4, 5)
    check(torch.cat, [torch.empty(0), x, sample(torch.int32, 3, 0, 5), sample(dtype, 3, 2, 5)], -2)
    check(torch.stack, [x, sample(dtype, 3, 4, 5)], -1)
    check(functional.pad, x, (1, 0, 2, 3), value=1)
    check(x.repeat, 2, 1, 3, 2)
    check(x.roll, (-1, 7), (0, 2))
    check(x.flip, (0, -1))
    check(aten.copy, x, sample(torch.int8, 5))
    check(x.select_scatter, sample(dtype, 3, 5), 1, -1)
    for start, end, step in [(None, None, 2), (-3, 100, 1), (-100, 2, 1), (9, 12, 1)]:
        check(x.slice_scatter, sample(dtype, *x[..., start:end:step].shape), -1, start, end, step)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.int64])
def test_indexing(dtype):
    x = sample(dtype, 4, 5, 6, 3)
    rows = torch.tensor([[3], [-4]])
    columns = torch.tensor([2, -2, 0], dtype=torch.int32)
    every = slice(None)
    for subscripts in [(rows,), (rows, columns), (every, rows, columns), (every, rows, every, columns), (rows[:0],)]:
        check(operator.getitem, x, subscripts)
        indices = [None if subscript is every else subscript for subscript in subscripts]
        check(aten.index_put, x, indices, sample(dtype, *x[subscripts].shape))
        check(aten.index_put, x, indices, sample(dtype))
    check(functional.embedding, torch.randint(50, (40, 30)).T, sample(dtype, 50, 33))
    check(aten._unsafe_index, x, [None, rows])
    check(x.index_select, 2, torch.tensor(5))
    for dim in range(-1, 3):
        check(x.index_select, dim, torch.tensor([2, 0, 2]))
        check(x.index_copy, dim, torch.tensor([2, 0]), sample(dtype, *x.narrow(dim, 0, 2).shape))
        positions = torch.rand(3, 3, 3, 3).argsort(dim)
        check(x.gather, dim, positions)
        check(x.scatter, dim, positions, sample(dtype, 4, 4, 4, 3))


@pytest.mark.parametrize("index", [4, -1, -5, 1 << 61])
def test_an_index_out_of_range_is_a_fault_before_anything_is_written(index):
    x = torch.ones(4, 2)
    indices = torch.tensor([0, index])
    values = torch.full((2, 2), 2.0)
    result = torch.zeros(4, 2)
    assert run_routine("embedding", result[:2], x, indices)
    assert run_routine("gather", result[:2, :1], x, 0, indices[:, None])
    assert run_routine("index_copy", result, x, 0, indices, values)
    assert not result.any()
    assert run_routine("index", result[:2], x, [indices]) == (index != -1)
    assert run_routine("index_put", result, x, [indices], values) == (index != -1)


def test_updates_work_in_place():
    row = torch.randn(1, 3)
    index = torch.tensor([2])
    calls = {
        "copy": (row,),
        "index_copy": (0, index, row),
        "index_put": ([index], row),
        "scatter": (0, index.expand(1, 3), row),
        "select_scatter": (row[0], 0, 2),
        "slice_scatter": (row, 0, 2, 3),
    }
    assert calls.keys() == UPDATES
    for name, arguments in calls.items():
        x = torch.randn(4, 3)
        expected = getattr(aten, name)(x, *arguments)
        assert not run_routine(name, x, x, *arguments) and torch.equal(x, expected)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.int64, torch.float32])
def test_scans(dtype):
    x = sample(dtype, 3, 300, 2)
    for dim in range(-1, 2):
        check(x.cumsum, dim)
        check(x.any, dim)
        check(x.all, dim, keepdim=True)
        check(x[:0].all, dim)
        if dtype != torch.bool:
            check(x.argmax, dim)
            check(x.argmin, dim, keepdim=True)
        if not dtype.is_floating_point:
            check(x.sum, dim)
    check(lambda: (x.any(), x.all((0, 2)), (x > 0).sum()))


def test_threads_share_large_tensors():
    x = torch.randn(101, 701)
    check(lambda: (x.cumsum(1), x.argmax(0), x.bfloat16(), torch.cat([x, x], 1), torch.where(x[0] > x, x, 0)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.add(x, alpha=2),
        lambda x: x % 0.3,
        lambda x: x * 1j,
        lambda x: x[x.new_tensor([True, False], dtype=torch.bool)],
        lambda x: x.index_put((torch.tensor([0, 0]),), x, accumulate=True),
        lambda x: torch.arange(0, 1, 0.1),
    ],
)
def test_what_a_routine_would_get_wrong_is_left_to_pytorch(function):
    x = torch.ones(2)
    with Compared() as compared:
        function(x)
    assert len(compared.left) == 1
