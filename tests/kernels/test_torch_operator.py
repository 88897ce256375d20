"""Kernels inside a user's module."""

import copy
import io
import json
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import costmodel
from collectors.program import Launch, Pointer, Program, Scratch, Source, TensorMap
from costmodel.programs import catalog
from costmodel.programs.callable import Kernel, load_kernel
from costmodel.programs.export import describe_steps, read_steps, source_files
from tests.support import H100, T4, emulated_target

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.*deprecated")

ROWS, OUTPUTS, INPUTS = 37, 53, 101


def tuned(task):
    return costmodel.tune(task, trials=0, device="cpu", model="analytic").kernel


def sample(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, atol=1e-3, rtol=1e-4)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    yield
    torch.compiler.reset()


@pytest.fixture(scope="module")
def linear():
    return tuned(f"linear-{ROWS}x{OUTPUTS}x{INPUTS}-frozen")


@pytest.fixture(scope="module")
def accumulate():
    """Returns x * scale, and adds that to a total. Its result comes before the total, and its size is a scalar."""
    size = ROWS * OUTPUTS
    kernel = costmodel.CustomKernel(
        name="accumulate",
        language="c",
        source="// \"naïve\" \\ '''\nvoid accumulate(float* y, float* x, int n, float* total, float* scale) {\n"
        "for (int i = 0; i < n; i++) total[i] += y[i] = x[i] * *scale; }",
        knobs={"UNUSED": [0]},
        arguments=lambda random: [
            costmodel.Output((ROWS, OUTPUTS)),
            random.standard_normal((ROWS, OUTPUTS), np.float32),
            np.int32(size),
            costmodel.InOut(np.ones((ROWS, OUTPUTS), np.float32)),
            np.array(3, np.float32),
        ],
        reference=lambda x, n, total, scale: (x * scale, total + x * scale),
    )
    return tuned(kernel.task())


@pytest.fixture(scope="module")
def dynamic():
    return costmodel.DynamicKernel("linear", device="cpu", model="analytic")


class Network(torch.nn.Module):
    """It holds each kind of kernel."""

    def __init__(self, linear, accumulate, dynamic):
        super().__init__()
        self.w = torch.nn.Parameter(sample(OUTPUTS, INPUTS, seed=1))
        self.register_buffer("total", torch.zeros(ROWS, OUTPUTS))
        self.linear = linear
        self.frozen = linear.freeze(2 * self.w)
        self.accumulate = accumulate
        self.dynamic = dynamic

    def forward(self, x):
        y = self.linear(x, self.w) + self.frozen(x.relu()) - self.dynamic(x.sin(), self.w)
        scaled, total = self.accumulate(y, self.total, 0.5)
        return scaled + total


@pytest.fixture
def network(linear, accumulate, dynamic):
    return Network(linear, accumulate, dynamic)


def expected_scaled(x):
    return 0.5 * (x + 2 * x.relu() - x.sin()) @ sample(OUTPUTS, INPUTS, seed=1).T


def reloaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


FORMS = {
    "plain": lambda module, x: module,
    "eager": lambda module, x: torch.compile(module, fullgraph=True, backend="eager"),
    "aot_eager": lambda module, x: torch.compile(module, fullgraph=True, backend="aot_eager"),
    "costmodel": lambda module, x: torch.compile(
        module, fullgraph=True, backend="costmodel", options={"model": "analytic"}
    ),
    "export": lambda module, x: torch.export.export(module, (x,)).module(),
    "strict export": lambda module, x: torch.export.export(module, (x,), strict=True).module(),
    "trace": lambda module, x: torch.jit.trace(module, x, check_trace=False),
    "make_fx": lambda module, x: make_fx(module)(x),
    "deepcopy": lambda module, x: copy.deepcopy(module),
    "save": lambda module, x: reloaded(module),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_module_of_kernels_follows_its_inputs_and_keeps_its_state(network, form):
    module = form(network, sample(ROWS, INPUTS))
    network.total.zero_()  # a tracer runs it
    total = 0
    for seed in (2, 3, 4):
        x = sample(ROWS, INPUTS, seed=seed).requires_grad_()
        scaled = expected_scaled(x.detach())
        total = total + scaled
        y = module(x)
        assert_close(y, scaled + total)
        assert not y.requires_grad


LOADER = """
import sys
import costmodel
assert "torch" not in sys.modules
import torch
x = torch.load("x.pt")
torch.save([torch.export.load("exported.pt2").module()(x), torch.jit.load("traced.pt")(x)], "results.pt")
"""


def test_saved_graphs_run_in_another_process(network, tmp_path):
    example, x = sample(ROWS, INPUTS), sample(ROWS, INPUTS, seed=2)
    traced = torch.jit.trace(network, example, check_trace=False)
    network.total.zero_()
    torch.jit.save(traced, tmp_path / "traced.pt")
    torch.export.save(torch.export.export(network, (example,)), tmp_path / "exported.pt2")
    torch.save(x, tmp_path / "x.pt")
    subprocess.run([sys.executable, "-c", LOADER], cwd=tmp_path, check=True)
    assert_close(torch.load(tmp_path / "results.pt"), [2 * expected_scaled(x)] * 2)


def test_a_saved_kernel_needs_no_torch(linear):
    script = """
import pickle, sys
import numpy as np
layer = pickle.load(sys.stdin.buffer)
assert (layer(np.ones((37, 101), np.float32)) == 101).all() and "torch" not in sys.modules
"""
    layer = linear.freeze(np.ones((OUTPUTS, INPUTS), np.float32))
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps(layer), check=True)


class Calling(torch.nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel

    def forward(self, x, w):
        return self.kernel(x, w)


def test_inductor_calls_a_kernel(linear):
    """The graph has nothing else, since Inductor takes many seconds to build a loop of its own."""
    w = sample(OUTPUTS, INPUTS)
    options = {"cpp.vec_isa_ok": False, "fx_graph_cache": False}
    compiled = torch.compile(lambda x, w: linear(x, w).T, fullgraph=True, options=options)
    for x in (sample(ROWS, INPUTS), sample(ROWS, INPUTS, seed=2)):
        assert_close(compiled(x, w), w @ x.T)


def test_a_dynamic_kernel_is_exported_once_for_all_sizes(dynamic):
    w = sample(OUTPUTS, INPUTS)
    shapes = ({0: torch.export.Dim("rows")}, None)
    module = torch.export.export(Calling(dynamic), (sample(ROWS, INPUTS), w), dynamic_shapes=shapes).module()
    for rows in (ROWS - 1, ROWS + 1):
        assert_close(module(sample(rows, INPUTS), w), sample(rows, INPUTS) @ w.T)


@pytest.mark.parametrize(("stride", "padding", "filter_size"), [(1, None, 3), (2, None, 4), (3, 0, 3), (2, 2, 5)])
def test_a_traced_convolution_has_the_shape_of_its_task(stride, padding, filter_size):
    convolution = costmodel.DynamicKernel("conv2d", stride=stride, padding=padding, device="cpu")
    x, w = sample(2, 9, 12, 3), sample(5, filter_size, filter_size, 3)
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        y = convolution(x, w)
    assert y.shape == catalog.parameters(convolution._task(x.shape, w.shape, "float32"))[-1].shape


def test_a_model_object_is_saved_with_its_dynamic_kernel():
    model = costmodel.load_model("analytic", "cpu")
    loaded = pickle.loads(pickle.dumps(costmodel.DynamicKernel("linear", device="cpu", model=model)))
    assert type(loaded._model) is type(model)


def test_numpy_weights_and_changing_numbers_work_in_a_graph(linear, accumulate):
    x, w = sample(ROWS, INPUTS), sample(OUTPUTS, INPUTS)
    layer = linear.freeze(w.numpy())
    scaled = torch.compile(
        lambda scale: accumulate(layer(x), torch.zeros(ROWS, OUTPUTS), scale)[0], fullgraph=True, backend="aot_eager"
    )
    for scale in (2.0, 3.0, 4.5, 5, np.float32(6)):
        assert_close(scaled(scale), float(scale) * x @ w.T)


def test_a_graph_returns_numpy_for_numpy(linear):
    x, w = sample(ROWS, INPUTS), sample(OUTPUTS, INPUTS)
    y = torch.compile(linear, fullgraph=True, backend="eager")(x.numpy(), w)
    assert_close(y, (x @ w.T).numpy())


def test_a_functionalised_call_sees_the_values(linear):
    x, w = sample(ROWS, INPUTS), sample(OUTPUTS, INPUTS)
    assert_close(torch.func.functionalize(lambda x: linear(x.clone().mul_(2), w))(x), 2 * x @ w.T)


def test_a_trace_refuses_what_it_could_not_follow(linear, accumulate):
    x, y = sample(ROWS, INPUTS), sample(ROWS, OUTPUTS)
    with pytest.raises(TypeError, match="a tensor as its first input"), pytest.warns(torch.jit.TracerWarning):
        torch.jit.trace(lambda w: torch.as_tensor(linear(x.numpy(), w)), sample(OUTPUTS, INPUTS))
    with pytest.raises(TypeError, match="can update only tensors"):
        make_fx(lambda y: accumulate(y, np.zeros((ROWS, OUTPUTS), np.float32), 1.0))(y)


def test_a_wrong_shape_is_named_while_tracing(linear):
    with pytest.raises(ValueError, match=r"w has shape \(101, 53\)"):
        torch.export.export(Calling(linear), (sample(ROWS, INPUTS), sample(INPUTS, OUTPUTS)))


@pytest.mark.parametrize("form", ["plain", "make_fx"])
def test_an_update_never_falsifies_a_gradient(accumulate, form):
    x = sample(ROWS, OUTPUTS)
    weight = sample(ROWS, OUTPUTS).requires_grad_()

    def update(total):
        return FORMS[form](lambda total: accumulate(x, total, 1.0), total)(total)

    with pytest.raises(ValueError, match="cannot update a tensor that requires them"):
        update(weight * 2)
    total = torch.ones(ROWS, OUTPUTS)
    loss = (weight * total).sum()
    update(total)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.no_grad():
        assert accumulate(x, weight, -1.0)[1] is weight and not weight.any()


def test_the_operator_passes_pytorchs_checks(accumulate):
    inputs = [sample(ROWS, OUTPUTS), sample(OUTPUTS, ROWS).T, torch.tensor(2.0)]
    arguments = accumulate.key, accumulate.description, inputs
    torch.library.opcheck(torch.ops.costmodel.kernel, arguments, test_utils=("test_schema", "test_faketensor"))


def test_a_described_program_is_read_back_whole():
    tasks = [costmodel.task(name, "float16") for name in ("linear-64x64x4096", "conv2d-b2-14x14x64-o64-f3s1")]
    programs = [catalog.program(task, schedule, H100) for task in tasks for schedule in catalog.space(task, H100)[::97]]
    mapped_scratch = TensorMap(Scratch("packed", 512, zeroed=False), (16, 16), 16, 8, (3, 1, 1))
    programs.append(Program.of(Source("cuda", ""), Launch((Pointer(0), mapped_scratch), once=True, dependent=True)))
    for program in programs:
        texts = {file: source.text for source, file in source_files(program).items()}
        assert read_steps(json.loads(json.dumps(describe_steps(program))), "cuda", texts) == program


def changed(kernel, **fields):
    return json.dumps(json.loads(kernel.description) | fields)


def test_a_cpu_that_cannot_run_a_saved_kernel_is_named(linear, cpu, monkeypatch):
    with pytest.raises(costmodel.DeviceError, match=f"this CPU is {cpu.device.arch}, not riscv64; tune it again"):
        load_kernel(changed(linear, device=replace(cpu.device, arch="riscv64").json))
    steps = [step | {"options": ["-mavx2", "-mfma"]} for step in json.loads(linear.description)["steps"]]
    monkeypatch.setattr("collectors.cpu.describe.ISA_FLAGS", {"portable": set()})
    with pytest.raises(costmodel.DeviceError, match="this CPU lacks avx2"):
        load_kernel(changed(linear, steps=steps))


def test_a_gpu_kernel_loads_only_on_its_kind_of_gpu(emulation, monkeypatch):
    target = replace(emulated_target(T4), ordinal=1)
    monkeypatch.setattr("costmodel.programs.portability.find_targets", {"cuda:1": [target]}.get)
    task = costmodel.task("linear-5x7x16", "float32")
    program = catalog.program(task, catalog.space(task, target.device)[0], target.device)
    kernel = Kernel(task.name, catalog.parameters(task), program, target)
    assert pickle.loads(pickle.dumps(kernel)).description == kernel.description
    with pytest.raises(costmodel.DeviceError, match=f"tuned on other, and this GPU is {target.device.name}"):
        load_kernel(changed(kernel, device=replace(target.device, name="other").json))


@pytest.mark.parametrize(
    ("fields", "cause"), [({"format": 2}, "upgrade costmodel"), ({"sources": {}}, "'kernel.c' is missing")]
)
def test_a_description_that_cannot_be_read_is_named(linear, fields, cause):
    with pytest.raises(costmodel.TuningError, match=cause):
        torch.ops.costmodel.kernel("unknown", changed(linear, **fields), [torch.ones(1)])
