"""Timing PyTorch's own kernels into records."""

import json
from dataclasses import replace

import pytest

import costmodel
from collectors.targets import find_targets
from costmodel.kernels.library import Elementwise, Gemm, library_kernel
from costmodel.latency.collecting import collect_pytorch
from costmodel.latency.lowering import launches_of
from costmodel.latency.suite import standard_kernels
from costmodel.latency.torch_calls import torch_call
from tests.latency.support import trace_function


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_call_that_is_timed_is_traced_as_the_kernel_that_it_stands_for(dtype):
    for kernel in standard_kernels(120, dtype):
        call = torch_call(kernel, "meta")
        trace = trace_function(call.func, *call.args, **call.keywords)
        (launch,) = [launch for call in trace.calls for launch in launches_of(call.operation)]
        if isinstance(kernel, Elementwise):
            assert (launch.kernel.columns, launch.kernel.strided) == (kernel.rows * kernel.columns, kernel.strided)
            assert launch.kernel.inputs == pytest.approx(kernel.inputs, abs=0.5)
        elif isinstance(kernel, Gemm):
            assert replace(launch.kernel, layout=kernel.layout) == kernel
        else:
            assert launch.kernel == kernel


def test_records_name_their_kernels_and_a_second_run_adds_only_what_is_missing(tmp_path):
    (target,) = find_targets("cpu")
    kernels = [library_kernel("linear-8x16x32", "float32", bias=True), library_kernel("gelu-8x64", "float32")]
    unsupported = library_kernel("linear-8x8x8", "float4")
    first = collect_pytorch({kernels[0]: "mine", unsupported: None}, target, tmp_path)
    second = collect_pytorch(dict.fromkeys(kernels), target, tmp_path)
    assert (first.statuses.total(), list(first.skipped), second.statuses.total()) == (1, ["linear-8x8x8"], 1)
    rows = costmodel.read(tmp_path)
    assert {library_kernel(row.task, row.dtype, **json.loads(row.schedule)) for row in rows.itertuples()} == set(
        kernels
    )
    assert (rows["latency_us"] > 0).all() and rows["compiler"].str.startswith("pytorch 2").all()
