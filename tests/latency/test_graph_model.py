"""The graph model and the boards of whole networks, on made-up times."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import costmodel
from costmodel.data.splits import fold_of
from costmodel.devices.catalog import GPUS
from costmodel.errors import DatasetError, ModelError
from costmodel.latency.folded_graph import FoldedGraph
from costmodel.latency.graph_model import GraphModel, GraphSettings
from costmodel.latency.graph_training import train_graph_model
from costmodel.latency.launch_graph import LaunchGraph
from costmodel.latency.timed import boards
from costmodel.latency.timed.networks import Timing, plan_networks
from costmodel.latency.timed.timm_tables import TRACED_BATCH, timm_timings, trace_path, write_traces
from costmodel.latency.tracing import trace_eager
from tests.command_line import succeed

QUICK = GraphSettings(width=16, epochs=60, learning_rate=0.02, shrinkage=0.002)
DEPTHWISE_SLOWDOWN = 3
TIMM_HEADER = "model,infer_img_size,infer_step_time,infer_batch_size,param_count\n"


def network(depthwise, dense):
    with torch.device("meta"):
        blocks = [nn.Conv2d(64, 64, 3, padding=1, groups=64, bias=False) for _ in range(depthwise)]
        return nn.Sequential(*blocks, *(nn.Conv2d(64, 64, 1, bias=False) for _ in range(dense)), nn.ReLU())


def images(batch=256):
    return torch.empty(batch, 64, 56, 56, device="meta")


def traced(depthwise, dense, batch=256):
    return trace_eager(network(depthwise, dense), images(batch), dtype=torch.float16)


def made_up(depthwise, dense):
    """A network whose depthwise convolutions take longer than estimated."""
    timing = Timing.of("net", f"{depthwise}-{dense}", GPUS["rtx-3090"], 0, traced(depthwise, dense))
    (timed,) = plan_networks([timing])
    factors = [DEPTHWISE_SLOWDOWN if "kernel=depthwise" in words else 1 for words in timing.graph.words]
    measured_us = timing.graph.counts @ (timed.planned.times.estimate_us * factors) + timed.idle_us
    return replace(timed, timing=timing._replace(measured_us=measured_us))


@pytest.fixture(scope="module")
def model():
    return train_graph_model([made_up(depthwise, dense) for depthwise in (0, 1, 4) for dense in (1, 3, 8)], QUICK)


def test_repeated_layers_are_one_node():
    graph = FoldedGraph.of(LaunchGraph.of(traced(3, 2)))
    assert list(graph.counts) == [3, 2, 1] and list(graph.node_of_launch) == [0, 0, 0, 1, 1, 2]
    assert graph.edges.T.tolist() == [[0, 0], [0, 1], [1, 1], [1, 2]]


def test_totals_alone_show_which_launch_is_slow(model):
    unseen = made_up(2, 5).planned
    depthwise, dense, _ = model.times_us(unseen)[0] / unseen.times.estimate_us
    assert depthwise == pytest.approx(DEPTHWISE_SLOWDOWN, rel=0.12) and dense == pytest.approx(1, rel=0.15)
    assert 1 < model.spread_on(GPUS["rtx-3090"]) < model.spread_on(GPUS["l4"])


def test_a_new_gpu_gets_the_differences_between_launches_but_not_the_timed_gpus_speed(model):
    typical = replace(made_up(1, 3).planned, gpu=GPUS["rtx-3090-ti"])
    node_us, planned_us = model.times_us(typical)[0], typical.times.estimate_us
    depthwise, dense, _ = node_us / planned_us
    assert depthwise > 2 * dense
    assert typical.graph.counts @ node_us == pytest.approx(typical.graph.counts @ planned_us, rel=0.25)


def test_a_saved_model_predicts_the_same_and_a_damaged_one_is_refused(model, tmp_path):
    model.save(tmp_path)
    state = torch.get_rng_state()
    planned = replace(made_up(1, 1).planned, gpu=GPUS["l4"])
    np.testing.assert_array_equal(GraphModel.load(tmp_path).times_us(planned), model.times_us(planned))
    assert torch.equal(state, torch.get_rng_state())
    (tmp_path / "weights.safetensors").write_bytes(b"")
    with pytest.raises(ModelError, match="damaged"):
        GraphModel.load(tmp_path)


@pytest.mark.parametrize(
    ("settings", "is_corrected"),
    [
        ({"dtype": "float16"}, True),
        ({"autocast": True}, True),
        ({}, False),
        ({"autocast": True, "model": "analytic"}, False),
        ({"autocast": True, "device": "mi300x"}, False),
        ({"autocast": True, "device": "p4"}, False),
    ],
)
def test_the_shipped_model_corrects_networks_with_a_16_bit_convolution(settings, is_corrected):
    rows = costmodel.predict_latency(network(1, 1), images(), runtime="pytorch", **{"device": "a40", **settings})
    assert ("graph model" in set(rows["source"])) == is_corrected


def test_a_convolution_of_sequences_is_left_to_the_model_of_kernels():
    sequences = torch.empty(4, 8, 100)
    rows = costmodel.predict_latency(nn.Conv1d(8, 8, 3), sequences, device="a40", runtime="pytorch", autocast=True)
    assert "convolution" in set(rows["layer"]) and "graph model" not in set(rows["source"])


def write_timm_tables(folder, architectures):
    for gpu, step_ms in (("rtx3090", 4), ("pro6000maxq", 2)):
        rows = "".join(f"{name},56,{step_ms * dense},256,1\n" for dense, name in enumerate(architectures, 1))
        (folder / f"benchmark-infer-amp-nchw-pt1-cu1-{gpu}.csv").write_text(TIMM_HEADER + rows)
    for dense, name in enumerate(architectures, 1):
        write_traces(trace_path(folder, name), name, 1_000_000, {"nchw-56": traced(1, dense, TRACED_BATCH)})


def test_a_stored_trace_serves_any_batch_but_no_other_network_of_that_name(tmp_path):
    write_timm_tables(tmp_path, ["same", "rebuilt"])
    write_traces(trace_path(tmp_path, "rebuilt"), "rebuilt", 2_000_000, {"nchw-56": traced(1, 1, TRACED_BATCH)})
    timings = timm_timings(tmp_path)
    assert [(each.gpu.name, each.measured_us) for each in timings] == [("rtx-pro-6000-max-q", 2e3), ("rtx-3090", 4e3)]
    assert timings[0].graph.launches == list(LaunchGraph.of(traced(1, 1)).launches)


def test_a_stored_trace_scales_the_groups_of_a_convolution_for_each_image(tmp_path):
    def grouped(batch):
        module = nn.Conv2d(8 * batch, 16 * batch, 1, groups=batch, device="meta")
        return trace_eager(module, torch.empty(1, 8 * batch, 56, 56, device="meta"))

    write_timm_tables(tmp_path, ["net"])
    write_traces(trace_path(tmp_path, "net"), "net", 1_000_000, {"nchw-56": grouped(TRACED_BATCH)})
    assert timm_timings(tmp_path)[0].graph.launches == LaunchGraph.of(grouped(256)).launches


def test_tables_without_traces_say_how_to_make_them(tmp_path):
    (tmp_path / "benchmark-infer-amp-nchw-pt1-cu1-rtx3090.csv").write_text(TIMM_HEADER + "net,56,1,256,1\n")
    with pytest.raises(DatasetError, match=r"timm_traces\.py"):
        timm_timings(tmp_path)


def test_the_left_out_gpus_times_and_the_test_architectures_never_reach_training(tmp_path, monkeypatch):
    names = [f"net{number}" for number in range(8)]
    tested = [name for name in names if fold_of(name, boards.FOLDS) == boards.TEST_FOLD]
    write_timm_tables(tmp_path, names)
    monkeypatch.setattr(boards, "GRAPH_MODELS", {"gnn": replace(QUICK, epochs=4)})
    timings = timm_timings(tmp_path)

    def predicted_us(is_spoiled):
        spoiled = [each._replace(measured_us=9 * each.measured_us) if is_spoiled(each) else each for each in timings]
        tables = boards.timm_boards(spoiled, seed=0).values()
        return [list(table.query("gpu == 'rtx-3090'")["predicted_us"]) for table in tables]

    known, left_out = predicted_us(lambda each: False)
    assert predicted_us(lambda each: each.architecture in tested) == [known, left_out]
    known_after, left_out_after = predicted_us(lambda each: each.gpu.name == "rtx-3090")
    assert known_after != known and left_out_after == left_out


def write_neusight_runs(folder, products):
    config = {"model_type": "gpt2", "vocab_size": 50, "n_embd": 32, "n_head": 2, "n_layer": 2}
    files = {
        "data/DLmodel_configs/gpt2_tiny.json": json.dumps(config),
        "results/opgraph/gpt2_tiny-inf-8-3.csv": pd.DataFrame({"FwOps": [str(products)]}).to_csv(),
        "label/NVIDIA_L4/gpt2_tiny-inf-8-3.json": '{"e2e_latency": 2}',
        "label/NVIDIA_L4/gpt2_tiny-inf-8-3-fusion.json": '{"e2e_latency": 1}',
        "label/Tesla_T4/gpt2_tiny-inf-8-3.json": '{"e2e_latency": 4}',
        "summary/summary.csv": "model_name,seqlen,batch,device,mode,option,neusight_all_e2e_latency\n"
        "gpt2_tiny,8,3,NVIDIA_L4,inf,,3\ngpt2_tiny,8,3,Tesla_T4,inf,,4\ngpt2_tiny,8,3,NVIDIA_L4,inf,fusion,9\n",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


LINEARS = [("Linear", (24, k, n)) for k, n in ((32, 96), (32, 32), (32, 128), (128, 32), (32, 50))]
PRODUCTS = [*LINEARS, ("BMM", (6, 8, 16, 8)), ("BMM", (6, 8, 8, 16))]


def test_the_leaderboard_scores_neusights_runs_beside_its_own_predictions(tmp_path):
    write_neusight_runs(tmp_path, PRODUCTS)
    succeed("leaderboard", "only=neusight", f"neusight={tmp_path}", f"out={tmp_path}/out")
    everything, unseen = (tmp_path / "out/leaderboard.md").read_text().split("\n## ")[1:]
    assert "2 timings" in everything and "| NeuSight | 25.0% |" in everything and "| roofline |" in everything
    assert "| NeuSight | 50.0% |" in unseen


def test_a_run_that_differs_from_its_stored_graph_is_refused(tmp_path):
    write_neusight_runs(tmp_path, LINEARS)
    with pytest.raises(DatasetError, match="has the products"):
        boards.neusight_boards(tmp_path, {})


def test_a_model_that_has_seen_the_test_gpus_is_refused(tmp_path):
    with pytest.raises(ModelError, match="has not seen h100"):
        boards.neusight_boards(tmp_path, {"shipped": None})
