"""A few rows against a large weight, and the packed weights that it shares with `outer`."""

from dataclasses import replace

import numpy as np
import pytest

import costmodel
from collectors.builder import Builder
from costmodel.backends.cpu.caller import CpuCaller
from costmodel.kernels.frozen_steps import split
from costmodel.programs import catalog
from costmodel.search.ranking import rank
from tests.kernels.test_cpu import with_emulated_vectors


def first(task, device, family, **knobs):
    return next(s for s in catalog.space(task, device) if s.family == family and knobs.items() <= s.items())


@pytest.mark.parametrize(
    ("name", "dtype", "isa"),
    [
        ("linear-{}x{}x{}", "float32", "avx512"),
        ("linear-{}x{}x{}", "bfloat16", "avx2"),
        ("matmul-{}x{}x{}", "float32", "portable"),
        ("matmul-{}x{}x{}", "bfloat16", "avx2"),
        ("linear-{}x{}x{}-frozen", "bfloat16", "avx2"),
    ],
)
def test_one_schedule_is_right_for_any_rows_and_ragged_sizes(collector, cpu, name, dtype, isa):
    device = replace(cpu.device, isas=(isa,), units=2)
    schedule = first(costmodel.task(name.format(1, 100, 100), dtype), device, "gemv", threads=2)
    for sizes in [(1, 4211, 37), (2, 77, 301), (7, 5, 3)]:
        task = costmodel.task(name.format(*sizes), dtype)
        program = catalog.program(task, schedule, device)
        if isa not in cpu.device.isas:
            program = with_emulated_vectors(program)
        (result,) = collector.measure(replace(catalog.check_data(task, device), launches=1), [program])
        assert result.message is None, task.name


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["linear-{}x1536x576", "linear-{}x768x3072-frozen", "matmul-{}x2304x768"])
def test_it_is_ranked_first_for_a_few_rows_and_not_offered_for_more(cpu, name, dtype):
    for rows in (1, 4):
        assert rank(costmodel.task(name.format(rows), dtype), cpu.device).schedules[0].family == "gemv"
    assert "gemv" not in {s.family for s in catalog.space(costmodel.task(name.format(5), dtype), cpu.device)}


def test_it_reads_the_weights_that_outer_packed_for_another_shape(cpu):
    prompt = costmodel.task("linear-40x77x301-frozen", "float32")
    token = costmodel.task("linear-1x77x301-frozen", "float32")
    outer = first(prompt, cpu.device, "outer", swap=0, nv=3)
    gemv = first(token, cpu.device, "gemv", nv=3)
    assert catalog.packed_layout(prompt, outer) == catalog.packed_layout(token, gemv) is not None

    def halves(task, schedule):
        (built,) = Builder().link([catalog.program(task, schedule, cpu.device)])
        return [CpuCaller(steps, parameters).run for parameters, steps in split(catalog.parameters(task), built)]

    pack, _ = halves(prompt, outer)
    _, multiply = halves(token, gemv)
    x, w = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in token.input_shapes.values())
    (y,) = multiply([x, np.zeros_like(w), *pack([w])])
    np.testing.assert_allclose(y, x @ w.T, atol=1e-3)


def test_a_packed_layout_follows_the_weight_and_not_the_rest_of_the_task(cpu):
    def of(task, family="outer", dtype="float32", **knobs):
        task = costmodel.task(task, dtype) if isinstance(task, str) else task
        return catalog.packed_layout(task, first(task, cpu.device, family, **knobs))

    base = of("linear-40x64x64-frozen", swap=0, nv=2)
    shapes = {"A": (3, 7, 64), "B": (64, 64)}
    renamed = costmodel.expression("Y[p,q,r] = relu(sum(A[p,q,s] * B[r,s]))", shapes, "float32", frozen=["B"])
    assert of(renamed, swap=0, nv=2) == base
    others = [
        of("linear-40x64x64-frozen", swap=0, nv=3),
        of("linear-40x64x64-frozen", dtype="bfloat16", swap=0, nv=2),
        of("matmul-40x64x64-frozen", swap=0, nv=2),
        of("conv2d-b1-8x8x16-o64-f3s1-frozen", swap=0, nv=3),
        of("conv2d-b1-8x8x16-o64-f3s1-frozen", "winograd", tile=2, nv=3),
        of("conv2d-b1-8x8x16-o64-f3s1-frozen", "winograd", tile=4, nv=3),
    ]
    assert len({None, base, *others}) == 2 + len(others)
    assert of("linear-40x64x64", swap=0) is None
    assert of("linear-40x64x64-frozen", swap=1) is None
    assert of("linear-40x64x64-frozen", "dot") is None


def test_a_chain_has_a_layout_if_any_of_its_stages_packs(cpu):
    task = costmodel.task("gatedmlp-8x32x64-frozen", "float32")
    for schedule in catalog.space(task, cpu.device)[::7]:
        packs = any(step.launch.once for step in catalog.program(task, schedule, cpu.device).steps)
        assert (catalog.packed_layout(task, schedule) is not None) == packs
