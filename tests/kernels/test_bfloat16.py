"""bfloat16 tensors on the CPU, with float32 arithmetic."""

import platform
import random
import runpy
from dataclasses import replace

import numpy as np
import pytest
import torch

import costmodel
from collectors.builder import Builder
from collectors.check_data import dtype_of
from costmodel.kernels.arrays import as_numpy, as_torch
from costmodel.programs import catalog
from tests.kernels.test_cpu import with_emulated_vectors
from tests.kernels.test_expressions import SEEDS, failures
from tests.random_expressions import random_task

BFLOAT16 = dtype_of("bfloat16")


@pytest.mark.parametrize(
    ("name", "family", "isa", "knobs"),
    [
        ("linear-13x77x301-frozen", "outer", "avx2", {"swap": 0, "nv": 3, "kc": 128}),
        ("matmul-13x77x301-frozen", "outer", "portable", {"swap": 0}),
        ("conv2d-b1-9x7x19-o21-f3s1", "outer", "avx2", {"swap": 1}),
        ("conv2d-b1-9x7x19-o21-f3s2", "dot", "avx2", {}),
        ("linear-5x77x601", "dot", "avx512", {"kc": 512}),
        ("layernorm-7x301", "rows", "avx2", {}),
        ("depthwise-b2-9x7x21-f3s2", "nest", "portable", {}),
    ],
)
def test_each_family_matches_the_reference(collector, cpu, name, family, isa, knobs):
    task = costmodel.task(name, "bfloat16")
    device = replace(cpu.device, isas=(isa,), units=2)
    space = [s for s in catalog.space(task, device) if s.family == family and knobs.items() <= s.items()]
    program = catalog.program(task, random.Random(name).choice(space), device)
    if isa not in cpu.device.isas:
        program = with_emulated_vectors(program)
    (result,) = collector.measure(replace(catalog.check_data(task, device), launches=1), [program])
    assert result.message is None


def test_a_chain_and_random_expressions_match_the_reference(collector, cpu):
    tasks = [costmodel.task("attention-b1-h2-9x13x24", "bfloat16")]
    tasks += [random_task(seed, "bfloat16") for seed in range(2000, 2000 + SEEDS // 24)]
    for seed, task in enumerate(tasks):
        assert failures(collector, task, cpu.device, seed) == []


def test_results_are_rounded_to_nearest_even_and_nan_is_kept():
    every_value = np.arange(2**16 + 3).astype(np.uint16).view(BFLOAT16)  # the last three make a ragged vector
    task = costmodel.expression("Y[i] = X[i] * 1.5", {"X": every_value.shape}, "bfloat16")
    got = costmodel.tune(task, trials=0, device="cpu").kernel(every_value)
    with np.errstate(all="ignore"):
        expected = (every_value.astype(np.float32) * 1.5).astype(BFLOAT16)  # a quarter or more of them are ties
    assert got.dtype == BFLOAT16
    np.testing.assert_array_equal(got.astype(np.float32), expected.astype(np.float32))


def test_a_tuned_kernel_sums_in_float32_for_numpy_torch_and_its_export(tmp_path):
    task = costmodel.task("linear-9x20x1000-frozen", "bfloat16")
    result = costmodel.tune(task, trials=0, device="cpu")
    result.export(tmp_path)
    random = np.random.default_rng(0)
    # Whole numbers, whose sums are exact in float32 and far past the 256 at which bfloat16 stops counting.
    x, w = (random.integers(1, 4, shape).astype(BFLOAT16) for shape in task.input_shapes.values())
    expected = (x.astype(np.float32) @ w.astype(np.float32).T).astype(BFLOAT16)
    from_torch = result.kernel(as_torch(x).T.contiguous().T, as_torch(w))
    assert from_torch.dtype == torch.bfloat16
    exported = runpy.run_path(str(tmp_path / "launcher.py"))["kernel"]
    for got in (result.kernel(x, w), result.kernel.freeze(w)(x), exported(x, w), as_numpy(from_torch)):
        assert got.dtype == BFLOAT16 and got.tolist() == expected.tolist()


def test_packed_weights_take_two_bytes_each(cpu):
    task = costmodel.task("linear-64x192x100-frozen", "bfloat16")
    schedule = next(s for s in catalog.space(task, cpu.device) if s.family == "outer" and not s["swap"])
    _, multiply = catalog.program(task, schedule, cpu.device).steps
    assert [need.size_bytes for need in multiply.launch.scratch if need.name == "packed"] == [2 * 192 * 100]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
def test_the_avx512_form_compiles(cpu):
    task = costmodel.task("layernorm-7x301", "bfloat16")
    device = replace(cpu.device, isas=("avx512",))
    Builder().require(catalog.program(task, catalog.space(task, device)[0], device).sources[0])
