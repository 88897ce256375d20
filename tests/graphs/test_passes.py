import random
from collections import Counter

import pandas as pd
import pytest
import torch

import costmodel
from costmodel.graphs import passes
from costmodel.graphs.compiling import CompileSettings, compile_trace, translated
from costmodel.graphs.graph import KernelNode
from costmodel.graphs.memory import ArenaSlots
from costmodel.graphs.modules import module_graph, module_trace
from costmodel.graphs.pass_sequences import sampled_sequences
from costmodel.graphs.passes import PASSES
from costmodel.graphs.passes.selector import PassSelector, read_sequences
from costmodel.graphs.passes.structure import structure
from costmodel.shipped import shipped
from tests.graphs.networks import Attentive, Convolutional
from tests.support import A100, emulated_target

CPU = torch.device("cpu")


def labels(network, *names):
    graph = passes.apply(module_graph(network, network.example(), None), names)
    return Counter(node.label for node in graph.nodes if graph.folded.isdisjoint(node.writes))


@pytest.mark.parametrize("kind", [Convolutional, Attentive])
def test_any_order_of_passes_keeps_the_outputs(kind):
    torch.manual_seed(0)
    network, picker = kind().eval(), random.Random(0)
    traced, arguments = module_trace(network, network.example())
    arguments[-1] = network.example()
    rewrites = [name for name in PASSES if name != "tune"]
    with torch.no_grad():
        expected = network(arguments[-1])
    for names in [rewrites, rewrites[::-1], *(picker.choices(rewrites, k=12) for _ in range(4))]:
        compiled = compile_trace(traced, CPU, CompileSettings(passes=names, model="analytic", compare=False))
        outputs = compiled.execution(arguments)
        torch.testing.assert_close(
            outputs, list(expected) if kind is Convolutional else [expected], atol=2e-5, rtol=1e-4, msg=str(names)
        )


def test_a_network_runs_on_the_emulated_gpu(emulation):
    emulation(eager=True)
    network = torch.nn.Sequential(torch.nn.Linear(16, 24), torch.nn.GELU(), torch.nn.LayerNorm(24)).half()
    traced, arguments = module_trace(network, torch.randn(5, 16).half())
    settings = CompileSettings(passes=["fuse_epilogues", "pack_weights"], model="analytic", compare=False)
    compiled = compile_trace(traced, CPU, settings, emulated_target(A100))
    assert [node.label for node in compiled.graph.nodes] == ["linear+elementwise", "norm"]
    torch.testing.assert_close(compiled.execution(arguments)[0], traced.result[0], atol=2e-2, rtol=0)


def test_each_pass_does_its_work():
    image, text = Convolutional(), Attentive()
    assert labels(text)["exp"] == 1 and "exp" not in labels(text, "fold_constants")
    assert labels(text)["elementwise"] - labels(text, "share_subexpressions")["elementwise"] == 1
    assert (labels(image)["batch_norm"], labels(image, "fold_batch_norms")["batch_norm"]) == (2, 0)
    assert (labels(text)["linear"], labels(text, "merge_linears")["linear"]) == (4, 2)
    assert {"bmm", "softmax"}.isdisjoint(matched := labels(text, "match_attention")) and matched["attention"] == 1
    assert labels(image, "fuse_epilogues")["convolution+batch_norm+elementwise"] == 2
    assert any(label.count("elementwise") == 5 and "reduction" in label for label in labels(text, "fuse_elementwise"))
    graph = passes.apply(module_graph(image, image.example(), None), ["propagate_layouts"])
    assert [graph.orders[node.output] for node in graph.nodes if node.label == "pool"] == [(0, 2, 3, 1)]
    written = sum(node.output.size_bytes for node in graph.nodes if isinstance(node, KernelNode))
    assert 0 < ArenaSlots(graph, graph.kernels).starts(graph.hints)[-1] < written / 1.5


def test_the_selector_drops_what_does_not_pay_and_learns_an_order():
    """On made-up timings, in which tuning only costs, and folding helps unless fusing has come first."""
    found = dict.fromkeys(PASSES, 0.5) | {"match_attention": 0.0, "forms": 8}
    rows = []
    for names in sampled_sequences(600, [0]):
        late = {"fold_batch_norms", "fuse_epilogues"} <= set(names) and names.index("fold_batch_norms") < names.index(
            "fuse_epilogues"
        )
        latency_us = 100 * 0.9 ** len(set(names) - {"tune"}) * (1.08 if late else 1)
        rows.append(("net", "cpu", pd.Series(found).to_json(), names, latency_us, 1 + 4 * ("tune" in names)))
    chosen = PassSelector.fit(
        pd.DataFrame(rows, columns=["network", "device", "structure", "passes", "latency_us", "compile_s"])
    ).choose(found)
    assert set(chosen) == set(PASSES) - {"tune", "match_attention"}
    assert chosen.index("fuse_epilogues") < chosen.index("fold_batch_norms")


def test_the_shipped_selector_goes_by_structure():
    selector = PassSelector.fit(read_sequences(shipped("datasets") / "_passes"))
    image, text = (
        selector.choose(structure(translated(module_trace(n, n.example())[0], CPU, "cpu")))
        for n in (Convolutional(), Attentive())
    )
    assert "propagate_layouts" in image and "propagate_layouts" not in text


def test_a_module_gives_its_tasks_with_their_counts_and_stays_as_it_was():
    image, text = Convolutional(), Attentive()
    assert {
        task.name: count
        for task, count in costmodel.extract_tasks(text, text.example()).items()
        if "expression" not in task.name
    } == {
        "linear-18x24x24": 4,
        "bmm-b6-9x9x8": 1,
        "softmax-54x9": 1,
        "bmm-b6-9x8x9": 1,
        "layernorm-18x24": 1,
    }
    assert {
        "conv2d-b2-19x15x3-o16-f3s2",
        "maxpool-b2-10x8x16-f3s2",
        "depthwise-b2-5x4x16-f3s1",
        "conv2d-b2-5x4x16-o8-f1s1g2",
    } < {task.name for task in costmodel.extract_tasks(image, image.example())}
    assert image.training and image.stem[1].num_batches_tracked == 0
    fused = costmodel.extract_tasks(text, text.example(), fused=True)
    assert costmodel.tune(next(iter(fused)), trials=0, device="cpu").latency_us > 0


@pytest.mark.parametrize("device", ["cpu", "h100"])
def test_a_larger_batch_is_predicted_to_take_longer(device):
    network = Convolutional()
    small, large = (costmodel.predict_latency(network, network.example(batch), device=device) for batch in (2, 4096))
    # The shipped model may or may not know this host's CPU.
    assert set(small["source"].replace("extrapolated", "model")) - {"overhead", "analytic"} == {"model", "roofline"}
    assert (small["predicted_us"] > 0).all()
    assert list(small["source"]).count("overhead") == (device == "cpu")
    assert large["predicted_us"].sum() > 1.5 * small["predicted_us"].sum()
