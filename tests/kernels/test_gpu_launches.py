"""How tuned and exported kernels use devices, streams, captures and modules, on the strict stand-in for CuPy."""

import json
import runpy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import costmodel
from collectors.builder import Builder
from costmodel.backends.registry import backend_of
from costmodel.graphs.launching import Workspace
from costmodel.programs import catalog, export
from costmodel.programs.callable import Kernel
from costmodel.search.in_process import InProcessRunner
from tests.support import T4, emulated_target

TARGET = emulated_target(T4)
K = 100
TASK = costmodel.task(f"linear-5x7x{K}", "float32")
WORKSPACE_ARGUMENT = 3


def split_k_program(task=TASK):
    return catalog.program(task, next(s for s in catalog.space(task, T4) if s["splits"] > 1), T4)


def tuned(ordinal=0):
    return Kernel(TASK.name, catalog.parameters(TASK), split_k_program(), replace(TARGET, ordinal=ordinal))


def exported(folder, task=TASK):
    program = split_k_program(task)
    about = {"format": export.FORMAT, "task": task.name, "dtype": task.dtype, "device": "t4", "replayed": False}
    about |= export.describe(program, catalog.parameters(task))
    (folder / export.RESULT_FILE).write_text(json.dumps(about))
    for source, name in export.source_files(program).items():
        (folder / name).write_text(source.text)
    export.export(folder, folder)
    return runpy.run_path(str(folder / export.LAUNCHER_FILE))["kernel"]


@pytest.fixture(params=["tuned", "exported"])
def kernel(request, cupy, tmp_path):
    return tuned() if request.param == "tuned" else exported(tmp_path)


def ones(cupy, dtype=np.float32):
    return [cupy.asarray(np.ones(shape, dtype)) for shape in ((5, K), (7, K))]


def test_arguments_are_packed_at_the_first_call_only(cupy, kernel, monkeypatch):
    x, w = ones(cupy)
    assert (kernel(x, w).get() == K).all()
    monkeypatch.setattr("ctypes.create_string_buffer", lambda *_: pytest.fail("the arguments were packed again"))
    for _ in range(3):
        assert (kernel(x, w).get() == K).all()


def test_each_stream_and_each_captured_graph_has_its_own_workspace(cupy, kernel):
    x, w = ones(cupy)
    first = cupy.cuda.Stream()
    second = cupy.cuda.Stream()
    for stream in (first, second, first):
        with stream:
            assert (kernel(x, w).get() == K).all()
    with first:
        first.begin_capture()
        kernel(x, w)
        first.end_capture()
    launches = cupy.emulated.launches
    assert [launch.stream for launch in launches] == [first.ptr, second.ptr, first.ptr, first.ptr]
    workspaces = [launch.arguments[WORKSPACE_ARGUMENT] for launch in launches]
    assert workspaces[0] == workspaces[2] and len(set(workspaces)) == 3


def test_a_captured_split_k_is_one_launch_and_is_right_in_any_order_of_replays(cupy, kernel):
    x, w = ones(cupy)
    captures = []
    with cupy.cuda.Stream() as stream:
        for _ in range(2):
            stream.begin_capture()
            y = kernel(x, w)
            captures.append((stream.end_capture(), y))
        for value, (graph, y) in enumerate([captures[1], captures[0], captures[1]], 2):
            assert [node.kind for node in graph.nodes] == ["kernel"]
            x.set(np.full(x.shape, value, np.float32))
            cupy.get_default_memory_pool().free_all_blocks()  # the graph's workspace must not be among them
            graph.launch()
            assert (y.get() == K * value).all()


def test_counters_can_be_zeroed_during_a_capture_as_strict_as_pytorchs(cupy):
    from collectors.cuda.capture import zeros_outside_capture

    with cupy.cuda.Stream() as stream:
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        counters = zeros_outside_capture(64)
        assert stream.end_capture().nodes == []
        assert not counters.get().any()
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="cudaMalloc"):  # so the mode was put back
            cupy.empty(64)


def test_a_kernel_runs_on_its_gpu_whichever_is_current(cupy):
    kernel = tuned(ordinal=1)
    with cupy.cuda.Device(1):
        x, w = ones(cupy)
    y = kernel(x, w)
    assert y.device.id == 1 and (y.get() == K).all()
    assert (kernel(x.get(), w.get()) == K).all()
    assert cupy.cuda.runtime.getDevice() == 0
    with pytest.raises(ValueError, match="is on device cuda:0"):
        kernel(*ones(cupy))


def test_an_exported_kernel_runs_on_the_current_gpu(cupy, tmp_path):
    kernel = exported(tmp_path)
    for ordinal in (1, 0):
        with cupy.cuda.Device(ordinal):
            assert (kernel(*ones(cupy)).get() == K).all()
    assert [launch.device for launch in cupy.emulated.launches] == [1, 0]


@pytest.mark.parametrize("ordinal", [0, 1])
def test_a_networks_launch_works_in_a_thread_that_has_no_context(cupy, emulation, ordinal):
    emulation(eager=True)
    (executable,) = Builder().link([split_k_program()])
    launch = Workspace(replace(TARGET, ordinal=ordinal), torch.device("cpu"), [executable]).launcher(executable)
    tensors = torch.ones(5, K), torch.ones(7, K), torch.zeros(5, 7)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(launch, *map(torch.Tensor.data_ptr, tensors)).result()
    assert (tensors[-1] == K).all()
    assert [launch.device for launch in cupy.emulated.launches] == [ordinal]


def test_a_second_export_to_a_folder_runs_the_new_kernel(cupy, tmp_path):
    for dtype in ("float32", "float16"):
        kernel = exported(tmp_path, TASK.with_dtype(dtype))
        x, w = ones(cupy, dtype)
        assert (kernel(x, w).get() == K).all()
    with pytest.raises(ValueError, match="but got"):
        kernel(w, x)


def test_a_strided_array_is_copied(cupy, kernel):
    x = cupy.asarray(np.tile(np.float32([1, 9]), (5, K)))[:, ::2]
    assert (kernel(x, ones(cupy)[1]).get() == K).all()


@pytest.fixture
def torch_on_the_stand_in(cupy, monkeypatch):
    """Gives PyTorch's streams and graphs to the stand-in, as both libraries share one driver on a GPU."""

    class Graph:
        def capture_begin(self, capture_error_mode):
            assert capture_error_mode == "thread_local"
            cupy.cuda.get_current_stream().begin_capture(cupy.cuda.runtime.streamCaptureModeThreadLocal)

        def capture_end(self):
            self._graph = cupy.cuda.get_current_stream().end_capture()

        def raw_cuda_graph_exec(self):
            return self._graph.graphExec

    def external_stream(pointer, device):
        return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, pointer)))

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "ExternalStream", external_stream)
    monkeypatch.setattr(torch.cuda, "device", lambda device: cupy.cuda.Device(device.index))
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: stream)
    monkeypatch.setattr(torch.cuda, "synchronize", cupy.cuda.runtime.deviceSynchronize)


def test_a_networks_kernels_are_chosen_by_the_gpus_clock_and_not_the_hosts(cupy, torch_on_the_stand_in):
    target = replace(TARGET, ordinal=1)
    with cupy.cuda.Device(1):
        arrays = [*ones(cupy), cupy.empty((5, 7), np.float32)]

    def bind(task, executable):
        (launcher,) = backend_of(T4).bind(executable, target)
        addresses = [array.data.ptr for array in arrays]
        return lambda: launcher.bind(addresses, lambda need: 0, cupy.cuda.get_current_stream().ptr)()

    unsplit = next(schedule for schedule in catalog.space(TASK, T4) if schedule["splits"] == 1)
    (result,) = InProcessRunner(target, bind).measure(TASK, [unsplit])
    _warm_up, *captured = (launch for launch in cupy.emulated.launches if launch.name not in ("evict", "hold"))
    assert result.latency_us == 1e3 * cupy.emulated.elapsed_ms / len(captured)
