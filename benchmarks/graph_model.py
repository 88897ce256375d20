"""Trains the graph model on timm's tables, once `timm_traces.py` has traced their networks.

    python benchmarks/graph_model.py train TABLES datasets/models/networks/graph    # rebuilds the shipped one
    python benchmarks/graph_model.py validate TABLES                                # compares settings
    python benchmarks/graph_model.py calibrate TABLES                               # finds DEVICE_SPREAD

Neither of the last two uses the leaderboard's test architectures.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from costmodel.cli.display import progress_bars
from costmodel.latency.graph_model import GraphSettings
from costmodel.latency.graph_training import train_graph_model
from costmodel.latency.timed.boards import TEST_FOLD, fold, gpu_splits
from costmodel.latency.timed.networks import plan_networks
from costmodel.latency.timed.timm_tables import CREDIT, timm_timings
from costmodel.models.validation import COVERAGE

VALIDATION_FOLD = 1
CHANGES = ({}, {"rounds": 0}, {"width": 32}, {"shrinkage": 0.1})


def read_networks(tables):
    with progress_bars() as progress:
        return plan_networks(timm_timings(Path(tables), progress))


def train(tables, out):
    networks = read_networks(tables)
    with progress_bars() as progress:
        model = train_graph_model(networks, GraphSettings(), progress=progress)
    model.provenance = replace(model.provenance, note=f"Trained on {len(networks):,} timings from {CREDIT}.")
    model.save(Path(out))
    print(f"{model.provenance.note} Wrote {out}")


def ratios(model, networks):
    """Of predicted to measured times."""
    totals_us = [each.timing.totals_us(model.times_us(each.planned))[0] for each in networks]
    return np.array(totals_us) / [each.timing.measured_us for each in networks]


def errors(training, validation, settings):
    return np.abs(ratios(train_graph_model(training, settings), validation) - 1).tolist()


def validate(tables):
    """Scores one fold of the architectures, on known GPUs and with each left out."""
    networks = read_networks(tables)
    training = [each for each in networks if fold(each) not in (TEST_FOLD, VALIDATION_FOLD)]
    validation = [each for each in networks if fold(each) == VALIDATION_FOLD]
    for change in CHANGES:
        settings = GraphSettings(**change)
        known = errors(training, validation, settings)
        left_out = []
        for others, own in gpu_splits(training, validation):
            left_out += errors(others, own, settings)
        print(f"{change or 'the defaults'}: {np.mean(known):.1%}, and {np.mean(left_out):.1%} with the GPU left out")


def calibrate(tables):
    """Two halves of the architectures are each predicted from the other half's timings on the other GPU."""
    networks = [each for each in read_networks(tables) if fold(each) != TEST_FOLD]
    halves = [[each for each in networks if fold(each) % 2 == half] for half in (0, 1)]
    log_errors = []
    log_spreads = []
    for training, validation in (halves, halves[::-1]):
        for others, own in gpu_splits(training, validation):
            model = train_graph_model(others, GraphSettings())
            log_errors += np.abs(np.log(ratios(model, own))).tolist()
            log_spreads += [np.log(model.spread)] * len(own)
    # What each network's interval needs beyond the spread on a known GPU, as `GraphModel.spread_on` adds them.
    needed = np.sqrt(np.maximum(np.square(log_errors) - np.square(log_spreads), 0))
    print(f"DEVICE_SPREAD = {np.exp(np.quantile(needed, COVERAGE)):.2f}")


if __name__ == "__main__":
    {"train": train, "validate": validate, "calibrate": calibrate}[sys.argv[1]](*sys.argv[2:])
