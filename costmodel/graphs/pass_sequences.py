"""Measures a network under many pass sequences, for the selector to learn from."""

import json
import os
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from collectors.files import digest, locked, replacing
from collectors.progress import Progress, silent
from costmodel.backends.registry import backend_of
from costmodel.backends.timing import HostTimer
from costmodel.graphs.compiling import CompileSettings, compile_trace, require_agreement, target_of, translated
from costmodel.graphs.modules import module_trace
from costmodel.graphs.passes import PASSES
from costmodel.graphs.passes.selector import FORMAT, FORMAT_KEY
from costmodel.graphs.passes.structure import structure
from costmodel.tasks.errors import TaskError

KEPT_SHARE = 0.7  # of the passes, in a random sequence
SHUFFLED_SHARE = 0.35  # of the sequences
TIMING_S = 0.25  # for each sequence, in all


def sampled_sequences(count: int, seed: Sequence[int]) -> list[tuple[str, ...]]:
    """All passes in the fixed order, then none, then random ones."""
    random, sequences = np.random.default_rng(seed), [tuple(PASSES), ()]
    while len(sequences) < count:
        names = [name for name in PASSES if random.random() < KEPT_SHARE]
        sequences.append(tuple(map(str, random.permutation(names) if random.random() < SHUFFLED_SHARE else names)))
    return sequences[:count]


def measure_sequences(
    network: str, module: torch.nn.Module, inputs: Any, sequences: Sequence[Sequence[str]], progress: Progress = silent
) -> pd.DataFrame:
    """Each compiles with empty caches. They are checked against PyTorch, then timed in turns."""
    traced, arguments = module_trace(module, inputs)
    if traced.refusal:
        raise TaskError(f"{network} cannot be compiled: {traced.refusal}")
    place = max(
        (tensor.device for tensor in arguments if isinstance(tensor, torch.Tensor)), key=lambda d: d.type == "cuda"
    )
    target, calls, seconds = target_of(place), [], []
    with locked(target.lock_path), torch.no_grad():
        for names in sequences:
            with _empty_cache():
                start = time.perf_counter()
                execution = compile_trace(traced, place, CompileSettings(passes=names, compare=False), target).execution
                require_agreement(execution(arguments), traced.result)
                seconds.append(time.perf_counter() - start)
            calls.append(partial(execution, arguments))
            progress(network, len(calls), len(sequences))
        backend = backend_of(target.device)
        samplers = [HostTimer(backend.synchronize).sampler([call] * backend.calls_per_timing) for call in calls]
        rounds = int(np.clip(TIMING_S * 1e6 / samplers[0](), 5, 40))
        # The first of each turn's two calls brings its own weights back into cache.
        turns = [[(sample(), sample())[1] for sample in samplers] for _ in range(rounds)]
    runs_us = list(map(list, zip(*turns, strict=True)))
    return pd.DataFrame(
        {
            "network": network,
            "device": target.device.name,
            "structure": json.dumps(structure(translated(traced, place, target.device.kind))),
            "passes": list(map(list, sequences)),
            "compile_s": seconds,
            "latency_us": list(map(statistics.median, runs_us)),
            "runs_us": runs_us,
            "measured_at": datetime.now(UTC).replace(microsecond=0),
        }
    )


def store_sequences(records: pd.DataFrame, folder: Path) -> Path:
    """A file for each run, so that none is lost."""
    table = pa.Table.from_pandas(records, preserve_index=False).replace_schema_metadata({FORMAT_KEY: str(FORMAT)})
    with replacing(path := folder / f"passes-{digest(records.to_json(date_format='iso'))}.parquet") as temporary:
        pq.write_table(table, temporary, compression="zstd")
    return path


@contextmanager
def _empty_cache() -> Iterator[None]:
    before = os.environ.get("COSTMODEL_CACHE", "")
    with tempfile.TemporaryDirectory() as os.environ["COSTMODEL_CACHE"]:
        try:
            yield
        finally:
            os.environ["COSTMODEL_CACHE"] = before
