import platform
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import costmodel
from collectors.builder import Builder
from collectors.program import Program
from costmodel.backends.registry import FAMILIES
from costmodel.programs import catalog
from costmodel.tasks.operators import Conv2d, Linear
from tests.support import H100, T4


def sizes(most):
    return st.one_of(st.integers(1, 9), st.integers(1, most))


def with_emulated_vectors(program):
    """For a CPU that lacks its instructions: the compiler splits the same source's vectors into narrower ones.

    Only the source is then under test, and optimising the split vectors in full would take five times as long.
    """
    return Program(tuple(replace(step, source=replace(step.source, options=("-Og",))) for step in program.steps))


@st.composite
def tasks(draw):
    if draw(st.booleans()):
        return Linear(m=draw(sizes(420)), n=draw(sizes(420)), k=draw(sizes(700)), dtype="float32")
    height = draw(sizes(18))
    width = draw(sizes(18))
    size = draw(st.integers(1, 5))
    padding = draw(st.sampled_from([0, 1, 2, 6]))
    assume(size <= min(height, width) + 2 * padding)
    others = {
        "batch": draw(st.integers(1, 2)),
        "channels": draw(sizes(100)),
        "outputs": draw(sizes(60)),
        "stride": draw(st.integers(1, 3)),
    }
    return Conv2d(height=height, width=width, filter=size, padding=padding, dtype="float32", **others)


@pytest.mark.parametrize("isas", [("avx2", "portable"), ("avx512",)])
@settings(max_examples=12)
@given(task=tasks(), threads=st.sampled_from([1, 2, 3]), picker=st.randoms(use_true_random=False))
def test_any_program_of_any_task_matches_the_reference(collector, cpu, isas, task, threads, picker):
    device = replace(cpu.device, isas=isas, units=threads)
    space = catalog.space(task, device)
    schedules = [space[picker.randrange(len(space))] for _ in range(3)]
    programs = [catalog.program(task, schedule, device) for schedule in schedules]
    programs = [
        program if schedule["isa"] in cpu.device.isas else with_emulated_vectors(program)
        for schedule, program in zip(schedules, programs, strict=True)
    ]
    data = replace(catalog.check_data(task, device), launches=1)
    assert [result.message for result in collector.measure(data, programs)] == [None] * 3


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
@pytest.mark.parametrize(("isa", "register"), [("avx512", "%zmm"), ("avx2", "%ymm")])
@pytest.mark.parametrize("family", ["outer", "dot"])
def test_kernels_use_their_own_fmas_and_no_blas(cpu, isa, register, family):
    task, device = costmodel.task("linear-64x64x64", "float32"), replace(cpu.device, isas=(isa,))
    schedule = next(schedule for schedule in catalog.space(task, device) if schedule.family == family)
    path = Builder().require(catalog.program(task, schedule, device).sources[0]).path
    listing = subprocess.run(["objdump", "-d", path], capture_output=True, text=True, check=True).stdout
    assert sum("vfmadd" in line and register in line for line in listing.splitlines()) >= 12
    assert "gemm" not in listing and "blas" not in listing


@pytest.mark.parametrize(
    "name", ["linear-1x128x1", "linear-1x1x1", "linear-65536x65536x65536", "conv2d-b64-512x512x512-o512-f7s1"]
)
def test_spaces_are_never_empty_and_plans_never_wrap(cpu, name):
    many_cores = replace(cpu.device, units=96, isas=("avx512", "avx2", "portable"))
    for device in (cpu.device, many_cores, H100, T4):
        task = catalog.on_device(costmodel.task(name), device)
        space = catalog.space(task, device)
        assert len(set(space)) == len(space) > 0
        for family, rows, plan in catalog.plans(task, space, device):
            assert set(space[rows[0]]) == set(FAMILIES[family].knobs)
            assert np.isfinite(plan.time_us).all() and (plan.time_us > task.flops / 1e10).all()
            assert all(np.all(size >= 0) for operation in plan.operations for size in operation.reads.values())


def test_float16_on_a_cpu_is_refused(cpu):
    with pytest.raises(costmodel.TaskError, match="CPU kernels are float32 or bfloat16"):
        catalog.on_device(costmodel.task("linear-8x8x8", "float16"), cpu.device)
