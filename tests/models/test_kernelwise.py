"""Chains are read kernel by kernel. The times here are made up."""

import json
from dataclasses import replace

import numpy as np
import pytest

import costmodel
from collectors.device import Device
from costmodel.data.groups import Group
from costmodel.models.features import Lowered
from costmodel.models.interface import Run, fit_model
from costmodel.models.kernelwise import MAX_KERNELS, Kernels
from costmodel.models.registry import known_device, model_class
from costmodel.models.transfer import Transfer
from costmodel.programs import catalog

KINDS = ("mlp", "transformer", "gnn")
TEXT = "T[i,j] = sum(X[i,k] * W[j,k]); U[i,j] = exp(T[i,j]); Y[i,j] = U[i,j] / sum(U[i,l])"
ROWS_SLOWDOWN = 4

pytestmark = pytest.mark.filterwarnings("ignore::costmodel.FarFromTraining")


@pytest.fixture(scope="module")
def device() -> Device:
    return known_device("amd-epyc-f25m17-2t")


def made_up_group(rows, device):
    """Each kernel takes its estimate, except that a `rows` kernel on two threads takes several times as long."""
    task = costmodel.expression(TEXT, {"X": (rows, 32), "W": (96, 32)}, "float32")
    schedules = catalog.space(task, device)[::5]
    times_us = np.zeros(len(schedules))
    for part in Lowered.of(task, device, schedules).parts:
        for kernel in part.plan.kernels:
            is_slowed = (kernel.family == "rows") & (kernel.plan.knobs["threads"] == 2)
            times_us[part.rows] += kernel.plan.time_us * np.where(is_slowed, ROWS_SLOWDOWN, 1)
    return Group(task, device, (), schedules, times_us)


@pytest.fixture(scope="module")
def chains(device):
    return [made_up_group(rows, device) for rows in (48, 64, 96, 128)]


@pytest.fixture(scope="module", params=KINDS)
def model(request, chains):
    return fit_model(model_class(request.param)(epochs=5, width=16, depth=1, batch_size=64), chains)


def predicted_us(model, group):
    return model.predict(group.task, group.device, group.schedules)


def test_kernels_share_out_the_estimate_and_pass_their_outputs_on(chains):
    group = chains[0]
    kernels = Kernels.of(Lowered.of(group.task, group.device, group.schedules))
    np.testing.assert_allclose(kernels.shares.sum(1), 1, rtol=1e-6)
    pairs = (kernels.shares > 0).sum(1) == 2
    assert pairs.any()
    np.testing.assert_allclose(kernels.flows[pairs, 1, 0], np.log2(1 + 48 * 96 * 4))
    assert not np.triu(kernels.flows).any()


def test_a_shorter_kernels_cost_is_learned(model, device):
    unseen = made_up_group(80, device)
    estimate_us = Lowered.of(unseen.task, device, unseen.schedules).estimate_us()
    errors = [np.log(each / unseen.latency_us).std() for each in (predicted_us(model, unseen), estimate_us)]
    assert errors[0] < errors[1] / 3


def test_a_prediction_does_not_depend_on_the_other_programs(model, chains):
    group = chains[0]
    alone_us = [predicted_us(model, group.only([row]))[0] for row in range(0, len(group.schedules), 9)]
    np.testing.assert_allclose(alone_us, predicted_us(model, group)[::9], rtol=1e-4)


def test_it_is_saved_and_adapted(model, chains, tmp_path):
    model.save(tmp_path)
    np.testing.assert_array_equal(
        predicted_us(costmodel.load_model(tmp_path), chains[0]), predicted_us(model, chains[0])
    )
    slower = [replace(group, latency_us=3 * group.latency_us) for group in chains]
    adapted = Transfer(method="moses", steps=10, adversarial=0.1).apply(model, slower, chains, Run())
    assert np.median(predicted_us(adapted, chains[0]) / predicted_us(model, chains[0])) == pytest.approx(3, rel=0.15)


def test_a_chain_past_the_limit_is_predicted(model, device):
    steps = "; ".join(f"T{n + 1}[i,j] = sum(T{n}[i,k] * W[j,k])" for n in range(MAX_KERNELS + 1))
    task = costmodel.expression(steps, {"T0": (32, 32), "W": (32, 32)}, "float32")
    schedules = catalog.space(task, device)[:3]
    assert len(Lowered.of(task, device, schedules).parts[0].plan.kernels) > MAX_KERNELS
    assert (model.predict(task, device, schedules) > 0).all()


@pytest.mark.parametrize(("has_chains", "setting", "expected"), [(1, True, True), (1, False, False), (0, True, False)])
def test_only_a_model_of_chains_reads_kernels(has_chains, setting, expected, chains, groups, tmp_path):
    fit_model(model_class("mlp")(epochs=1, kernelwise=setting), chains if has_chains else groups[:2]).save(tmp_path)
    assert json.loads((tmp_path / "model.json").read_bytes())["state"]["is_kernelwise"] is expected
