"""CUDA graphs. On a CPU, a stand-in for them repeats what was queued, at the addresses that it was queued with."""

import contextlib
import gc
import threading
import weakref
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import costmodel
from costmodel.graphs import execution, graph_cache, replay
from costmodel.graphs.compiling import CompileSettings, compile_trace
from costmodel.graphs.graph import Weights
from costmodel.graphs.launching import Workspace
from costmodel.graphs.modules import module_trace
from costmodel.graphs.replay import Replayer, capture_obstacle
from costmodel.graphs.tracing import trace
from costmodel.integrations import torch_compile
from tests.graphs.networks import Attentive, Convolutional

CPU = torch.device("cpu")
PASSES = ["fold_constants", "fuse_epilogues", "pack_weights", "reuse_buffers"]
pytestmark = pytest.mark.filterwarnings("error:costmodel")


class Mixed(nn.Module):
    """Has kernels of ours, a call into PyTorch, an output that is a view of an input, and two that share memory."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(16, 32)
        self.second = nn.Linear(32, 16)

    def forward(self, x):
        y = self.second(self.first(x).relu().flip(0))
        return y, y[1:], x[2]


class StandInGraph(TorchDispatchMode):
    """As on a GPU, nothing that is captured runs until a replay, and reading a value in a capture is an error."""

    capturing = None
    made = 0

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert StandInGraph.capturing is None and not torch.is_inference_mode_enabled()
        self.queue = []
        self.shared_pool = pool
        StandInGraph.capturing = self
        StandInGraph.made += 1
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        StandInGraph.capturing = None

    def pool(self):
        return self.shared_pool or id(self)

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        if function._schema.is_mutable:
            self.queue.append(lambda: function(*arguments, **(keywords or {})))
            return arguments[0]
        result = function(*arguments, **(keywords or {}))
        if not function.is_view:
            result.untyped_storage().fill_(255)
            self.queue.append(lambda: result.copy_(function(*arguments, **(keywords or {}))))
        return result

    def replay(self):
        with torch.no_grad():
            for work in self.queue:
                work()


@pytest.fixture
def stream(monkeypatch):
    """Installs the stand-in, and returns a list whose one item is the current stream."""
    current = [0]
    launcher = Workspace.launcher

    def capturable_launcher(workspace, program):
        launch = launcher(workspace, program)

        def start(*addresses):
            if StandInGraph.capturing:
                StandInGraph.capturing.queue.append(lambda: launch(*addresses))
            else:
                launch(*addresses)

        return start

    monkeypatch.setattr(Workspace, "launcher", capturable_launcher)
    monkeypatch.setattr("costmodel.graphs.routines.registry.WRITERS", {})  # a GPU has no routines
    monkeypatch.setattr(StandInGraph, "made", 0)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", StandInGraph)
    for name in ("Stream", "stream", "device"):
        monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)
    for module in (execution, replay, graph_cache):
        monkeypatch.setattr(module, "is_capturing", lambda _: StandInGraph.capturing is not None)
    for module in (execution, replay):
        monkeypatch.setattr(module, "current_stream", lambda _: current[0])
    return current


@pytest.fixture(autouse=True)
def afresh():
    torch._dynamo.reset()
    torch.manual_seed(0)
    costmodel.compile_summary(clear=True)


def example():
    return torch.randn(5, 32)[:, ::2]


def compiled_mixed():
    network = Mixed().requires_grad_(False)
    traced, arguments = module_trace(network, example())
    compiled = compile_trace(traced, CPU, CompileSettings(passes=PASSES, model="analytic", compare=False))
    return network, execution.Execution(replace(compiled.built, routines={})), arguments[:-1]


def test_a_replay_follows_its_inputs_and_keeps_earlier_results(stream):
    network, plain, weights = compiled_mixed()
    replayer = Replayer(plain)
    inputs = [example() for _ in range(5)]
    with torch.inference_mode():
        results = [replayer([*weights, x]) for x in inputs[:3]]
    results += [replayer([*weights, x]) for x in inputs[3:]]
    assert (StandInGraph.made, replayer.replays) == (1, 3)
    for x, (y, rest, row) in zip(inputs, results, strict=True):
        torch.testing.assert_close((y, rest, row), network(x))
        assert rest.data_ptr() == y[1].data_ptr() and row.data_ptr() == x[2].data_ptr()


def test_each_stream_and_set_of_weights_has_its_own_graph(stream):
    network, plain, weights = compiled_mixed()
    other = Mixed().requires_grad_(False)
    replayer = Replayer(plain)
    for _ in range(3):
        for stream[0] in (0, 1):
            for module, own in ((network, weights), (other, list(other.parameters()))):
                x = example()
                torch.testing.assert_close(replayer([*own, x])[0], module(x)[0])
    assert (StandInGraph.made, replayer.replays) == (4, 4)
    assert len({recording.graph.pool() for recording in replayer._recordings.values()}) == 2


def test_changed_weights_are_captured_again_once_they_rest(stream):
    network, plain, weights = compiled_mixed()
    replayer = Replayer(plain)
    for changes in (False, False, False, True, True, True, False, False):
        if changes:
            network.first.weight.mul_(-1.5)
        x = example()
        torch.testing.assert_close(replayer([*weights, x])[0], network(x)[0])
    assert (StandInGraph.made, replayer.replays) == (2, 2)


def test_the_callers_own_captures_are_right_in_any_order(stream):
    network, plain, weights = compiled_mixed()
    replayer = Replayer(plain)
    x = example()
    captures = []
    for _ in range(2):
        graph = StandInGraph()
        graph.capture_begin()
        captures.append((graph, replayer([*weights, x])[0]))
        graph.capture_end()
    torch.testing.assert_close(replayer([*weights, x])[0], network(x)[0])
    for graph, y in reversed(captures):
        x.copy_(example())
        network.second.weight.add_(0.1)
        graph.replay()
        torch.testing.assert_close(y, network(x)[0])
    assert StandInGraph.made == 2


def test_nothing_is_compiled_inside_the_callers_capture(stream):
    call = torch_compile.backend(torch.fx.symbolic_trace(lambda x: (x.relu() + 1,)), [example()])
    x = example()
    graph = StandInGraph()
    graph.capture_begin()
    (y,) = call(x)
    graph.capture_end()
    graph.replay()
    torch.testing.assert_close(y, x.relu() + 1)
    assert costmodel.compile_summary().empty


def test_a_capture_that_fails_leaves_plain_launches(stream, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(StandInGraph, "capture_begin", refuse)
    network, plain, weights = compiled_mixed()
    replayer = Replayer(plain)
    with pytest.warns(UserWarning, match="cannot capture a CUDA graph.*out of memory") as caught:
        for x in (example() for _ in range(4)):
            torch.testing.assert_close(replayer([*weights, x])[0], network(x)[0])
    assert len(caught) == 1 and gc.isenabled()


@pytest.mark.parametrize(
    ("function", "obstacle"),
    [
        (lambda x, scalar: functional.group_norm(x.tril().cumsum(0), 2) * torch.tensor(2.0), None),
        (lambda x, scalar: x * scalar, "mul uses a tensor on cpu"),
        (lambda x, scalar: x + torch.ones(4).to(x.device), "ones uses a tensor on cpu"),
        (lambda x, scalar: torch.linalg.eigvalsh(x), "_linalg_eigh may wait for the GPU"),
    ],
)
def test_what_cannot_be_captured_is_named(function, obstacle):
    x = torch.empty(4, 4, device="meta")
    graph = torch.fx.Graph()
    graph.output(graph.call_function(function, (graph.placeholder("x"), graph.placeholder("scalar"))))
    traced = trace(torch.fx.GraphModule({}, graph), [x, torch.tensor(2.0)], Weights())
    assert capture_obstacle(traced.graph, x.device) == obstacle


# On a real GPU. Without the comparison, our kernels run even where PyTorch's are faster.
OURS = {"compare": False, "model": "analytic"}


class Deep(nn.Module):
    """Few outputs and a long sum, so that the GEMM may be split along K, with counters in its scratch."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8192, 64), nn.GELU(), nn.Linear(64, 64), nn.LayerNorm(64))

    def forward(self, x):
        return self.layers(x)

    def example(self, batch=16):
        return torch.randn(batch, 8192)


def on_gpu(kind=Deep, device="cuda", **settings):
    network = kind().eval().to(device, torch.float16).requires_grad_(False)
    compiled = torch.compile(network, backend="costmodel", **(settings or {"options": OURS}))
    return network, compiled, lambda *batch: network.example(*batch).to(device, torch.float16)


def assert_near(got, wanted):
    torch.testing.assert_close(got, wanted, atol=0.04, rtol=0.02)


def replays():
    return costmodel.compile_summary()["replays"].sum()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [Deep, Convolutional, Attentive])
def test_gpu_replays_match_eager_and_keep_earlier_results(kind):
    network, compiled, make = on_gpu(kind)
    inputs = [make() for _ in range(6)]
    with torch.no_grad():
        results = [compiled(x) for x in inputs]
        assert_near(results, [network(x) for x in inputs])
    (row,) = costmodel.compile_summary().itertuples()
    assert row.kernels > 0 and row.replays == 4, row
    torch.randn(4, device="cuda")  # a capture that went wrong would have left the generator unusable


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"mode": "default"}, 2),
        ({"mode": "reduce-overhead"}, 2),
        ({"options": {**OURS, "cuda_graphs": False}}, 0),
    ],
)
def test_gpu_modes_choose_between_replays_and_plain_launches(settings, expected):
    network, compiled, make = on_gpu(**settings)
    with torch.inference_mode():
        for x in (make() for _ in range(4)):
            assert_near(compiled(x), network(x))
    assert replays() == expected, costmodel.compile_summary()["pytorch"].tolist()


@pytest.mark.gpu
def test_gpu_replays_follow_weights_that_change_or_move():
    network, compiled, make = on_gpu()
    layer = network.layers[2]
    changes = [
        lambda: None,
        lambda: layer.weight.neg_(),
        lambda: setattr(layer.weight, "data", layer.weight.flip(0)),
    ]
    with torch.no_grad():
        for change in changes:
            change()
            before = replays()
            for x in (make() for _ in range(3)):
                assert_near(compiled(x), network(x))
            assert replays() > before


@pytest.mark.gpu
def test_gpu_replays_take_inputs_that_are_strided_or_misaligned():
    network, compiled, _ = on_gpu()
    with torch.no_grad():
        for start in (0, 1, 2, 3):
            x = torch.randn(16, 8200, device="cuda", dtype=torch.float16)[:, start : start + 8192]
            assert_near(compiled(x), network(x))
    assert replays() == 2


@pytest.mark.gpu
@pytest.mark.parametrize("own_streams", [True, False])
def test_gpu_threads_replay_side_by_side(own_streams):
    network, compiled, make = on_gpu()
    inputs = [[make() for _ in range(20)] for _ in range(2)]
    streams = [torch.cuda.Stream() if own_streams else torch.cuda.current_stream() for _ in inputs]
    results = {}

    def work(index):
        with torch.no_grad(), torch.cuda.stream(streams[index]):
            results[index] = [compiled(x) for x in inputs[index]]

    with torch.no_grad():
        compiled(make())
    torch.cuda.synchronize()
    threads = [threading.Thread(target=work, args=(index,)) for index in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.synchronize()
    assert_near([results[0], results[1]], [[network(x) for x in own] for own in inputs])
    assert replays() >= 30


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [Deep, Convolutional])
def test_gpu_callers_capture_the_second_call_and_replay_in_any_order(kind):
    network, compiled, make = on_gpu(kind)
    x = make()
    captures = []
    with torch.no_grad():
        compiled(x)
        for _ in range(2):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                captures.append((graph, compiled(x)))
        assert_near(compiled(x), network(x))
        for graph, result in (captures[1], captures[0], captures[1]):
            x.copy_(make())
            next(network.parameters()).neg_()
            graph.replay()
            assert_near(result, network(x))
            assert_near(compiled(x), network(x))


@pytest.mark.gpu
def test_gpu_callers_capture_the_first_call_of_a_shape():
    network, compiled, make = on_gpu(options=OURS, dynamic=True)
    x = make(24)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        compiled(make(16))  # Dynamo itself reads the generator's state while it compiles, which no capture allows
        network(x)
        with torch.cuda.graph(graph):
            result = compiled(x)
        assert len(costmodel.compile_summary()) == 1
        for _ in range(3):
            x.copy_(make(24))
            assert_near(compiled(x), network(x))
            graph.replay()
            assert_near(result, network(x))


@pytest.mark.gpu
def test_gpu_graphs_with_a_host_tensor_launch_plainly():
    def function(x, host):
        return (x + host.to(x.device)).relu() * 2

    compiled = torch.compile(function, backend="costmodel", options=OURS)
    for _ in range(4):
        arguments = torch.randn(64, device="cuda"), torch.randn(64)
        assert_near(compiled(*arguments), function(*arguments))
    (row,) = costmodel.compile_summary().itertuples()
    assert row.kernels > 0 and row.replays == 0 and "no CUDA graph" in row.pytorch


@pytest.mark.gpu
def test_gpu_graphs_of_pytorchs_operators_outlive_each_other():
    def function(q, w):
        mixed = functional.scaled_dot_product_attention(q, q, q, is_causal=True)
        return (mixed.double() @ w).cumsum(-1)

    def arguments(tokens):
        return torch.randn(2, 4, tokens, 64, device="cuda").half(), torch.randn(64, 8, device="cuda").double() / 64

    short, long = (
        torch_compile.backend(torch.fx.symbolic_trace(lambda q, w: function(q, w)), arguments(tokens))
        for tokens in (32, 64)
    )
    for _ in range(3):
        short(*arguments(32))
        long(*arguments(64))
    gone = weakref.ref(long.__self__)
    del long
    gc.collect()
    torch.cuda.empty_cache()
    given = arguments(32)
    assert_near(tree_leaves(short(*given)), [function(*given)])
    assert gone() is None and replays() == 3, costmodel.compile_summary()["pytorch"].tolist()


@pytest.mark.gpu
def test_gpu_models_run_on_a_device_that_is_not_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    network, compiled, make = on_gpu(device="cuda:1")
    with torch.no_grad():
        for x in (make() for _ in range(4)):
            assert_near(compiled(x), network(x))
    assert replays() == 2 and torch.cuda.current_device() == 0
