"""Compares the torch.compile backend with eager PyTorch, on the samples of PyTorch's OpInfo and ModuleInfo databases.

Each case is called with its own values, with others, with extreme ones, and after its weights have changed. Values,
strides, aliasing and side effects must all match. It exits with 1 if any case differs.
"""

import argparse
import copy
import multiprocessing
import random
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from differential_cases import Case, entries, is_float
from torch.utils._pytree import tree_leaves, tree_map_only

import costmodel
from costmodel.cli.display import progress_bars
from costmodel.graphs.passes import PASSES
from costmodel.graphs.tracing import first_line

# Nothing is timed, so our kernels run even where PyTorch's are faster.
OPTIONS = {
    "passes": [name for name in PASSES if name != "tune"],
    "compare": False,
    "model": "analytic",
    "winograd": False,
}
RELATIVE_TOLERANCE = 1e-4
ABSOLUTE_TOLERANCE = 1e-5
# Where terms cancel, a value may also be off by a few times as much as eager's moves when the inputs move by rounding.
ROUNDING = 1e-6
ROUNDING_RUNS = 6
ROUNDING_FACTOR = 4
EXTREMES = (0.0, -0.0, 1e-40, 1e-20, -1e-20, 1.0, -1.0, 89.0, -95.0, 1e4, -1e4, 1e9, -1e9)
NOT_FINITE = (torch.inf, -torch.inf, torch.nan)
MAX_CPU_S = 20  # for one case, apart from the C compiler

SAME = "same"
DIFFERS = "differs"
FALLS_BACK = "falls back"  # the same, but only because the backend's own check refused its kernels
EAGER_FAILS = "eager fails"
DYNAMO_DIFFERS = "Dynamo differs"  # also with backend="eager"

Change = Callable[[torch.Tensor], torch.Tensor]  # gives new values for a tensor's memory
Check = Callable[[Case, random.Random, bool | None], dict[str, Any]]


def unchanged(values: torch.Tensor) -> torch.Tensor:
    return values


def others(values: torch.Tensor) -> torch.Tensor:
    """They keep their signs and stay in their range, which many operators need."""
    return values[torch.randperm(len(values))] * torch.empty_like(values).uniform_(0.5, 1)


def extremes(values: torch.Tensor) -> torch.Tensor:
    drawn = torch.tensor(EXTREMES)[torch.randint(len(EXTREMES), values.shape)]
    return torch.where(torch.rand_like(values) < 0.5, drawn, values)


def not_finite(values: torch.Tensor) -> torch.Tensor:
    """Only a few, so that most results stay finite."""
    count = min(len(NOT_FINITE), (len(values) + 3) // 4)
    drawn = torch.tensor(NOT_FINITE)[torch.randperm(len(NOT_FINITE))[:count]]
    return values.index_put([torch.randperm(len(values))[:count]], drawn)


def rounded(values: torch.Tensor) -> torch.Tensor:
    return values * (1 + ROUNDING * torch.randn_like(values))


# What happens to the weights before each call, and to the sample's inputs.
CALLS: dict[str, tuple[Change, Change]] = {
    "first": (unchanged, unchanged),
    "other values": (unchanged, others),
    "large values": (unchanged, lambda values: values * 100),
    "extreme values": (unchanged, extremes),
    "infinities and NaN": (unchanged, not_finite),
    "changed weights": (others, unchanged),
    "all changed": (others, others),
}


# With --dynamic, further calls give each size above 1 another value, which may depend on whether it leads the input.
RESIZINGS: dict[str, Callable[[int, bool], int]] = {
    "larger": lambda size, _: 3 * size + 1,
    "a larger batch": lambda size, leads: size + 17 if leads else size,
    "larger rows": lambda size, leads: size if leads else size + 3,
    "smaller": lambda size, _: max(2, size - 1),
}


def resized(inputs: Any, resizing: Callable[[int, bool], int]) -> Any:
    """Each tensor with its values repeated or cut to the new sizes."""
    leading = next((tensor.shape[0] for tensor in tensors_of(inputs) if tensor.ndim), None)

    def tensor_resized(tensor: torch.Tensor) -> torch.Tensor:
        for axis, size in enumerate(tensor.shape):
            if size > 1 and tensor.layout == torch.strided:
                tensor = tensor.index_select(axis, torch.arange(resizing(size, size == leading)) % size)
        return tensor

    return tree_map_only(torch.Tensor, tensor_resized, inputs)


def tensors_of(tree: Any) -> list[torch.Tensor]:
    leaves = tree_leaves(tree_map_only(torch.nn.Module, lambda module: [*module.state_dict().values()], tree))
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def overwritten(tree: Any, change: Change, seed: int) -> Any:
    """Writes to the tensors' memory in a way that PyTorch does not count."""
    torch.default_generator.manual_seed(seed)
    for tensor in filter(is_float, tensors_of(tree)):
        memory = tensor.new_empty(0).set_(tensor.untyped_storage())
        memory.copy_(change(memory))
    return tree


def copied(tree: Any) -> Any:
    """The copies have the strides of the originals, and share memory as they do."""
    memo: dict[int, Any] = {}

    def copy_of(leaf: Any) -> Any:
        is_sparse = isinstance(leaf, torch.Tensor) and leaf.layout != torch.strided
        return leaf.clone() if is_sparse else copy.deepcopy(leaf, memo)

    return tree_map_only((torch.Tensor, torch.nn.Module), copy_of, tree)


def observed(function: Callable[..., Any], state: Any, inputs: Any) -> list[Any]:
    """All that a caller can see after a call: its results, its inputs, its weights and the next random number."""
    torch.default_generator.manual_seed(0)
    result = function(state, inputs)
    return [*tree_leaves(result), *tensors_of((inputs, state)), torch.rand(())]


def forms(leaves: list[Any]) -> Iterator[Any]:
    """Everything about each leaf but a tensor's values."""
    first_holders: dict[int, int] = {}
    for position, leaf in enumerate(leaves):
        if not isinstance(leaf, torch.Tensor):
            yield repr(leaf)
        elif leaf.layout != torch.strided or leaf.is_nested or not leaf.numel():
            yield leaf.dtype, leaf.layout, leaf.shape
        else:
            strides = [stride for size, stride in zip(leaf.shape, leaf.stride(), strict=True) if size > 1]
            yield leaf.dtype, leaf.shape, strides, first_holders.setdefault(leaf.untyped_storage()._cdata, position)


def distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """It is 0 between equal infinities and between NaNs, and infinite between those and anything else."""
    a, b = (tensor.to_dense().to(torch.complex128 if a.is_complex() else torch.float64) for tensor in (a, b))
    equal = (a == b) | (a.isnan() & b.isnan())
    return (a - b).abs().nan_to_num(torch.inf, torch.inf).masked_fill(equal, 0)


def difference(got: list[Any], expected: list[Any], run_rounded: Callable[[int], list[Any]]) -> str | None:
    if len(got) != len(expected):
        return f"{len(got)} results for {len(expected)}"
    for position, (ours, theirs) in enumerate(zip(forms(got), forms(expected), strict=True)):
        if ours != theirs:
            return f"result {position} is {ours} for {theirs}"
    for position, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        if not isinstance(theirs, torch.Tensor):
            continue
        size = distance(theirs, torch.zeros_like(theirs)).nan_to_num(posinf=0)
        excess = distance(ours, theirs) - ABSOLUTE_TOLERANCE - RELATIVE_TOLERANCE * size
        wrong = excess > 0
        for seed in range(ROUNDING_RUNS):
            if wrong.any():
                wrong &= excess > ROUNDING_FACTOR * distance(run_rounded(seed)[position], theirs)
        if wrong.any():
            first = [tensor.to_dense()[wrong][0].item() for tensor in (ours, theirs)]
            return f"result {position} has {first[0]} for {first[1]}, and {int(wrong.sum())} such values"
    return None


def compare(case: Case, seed: int, **compile_arguments: Any) -> tuple[str, str, int]:
    """Returns the outcome, what differed, and how many calls were compared."""
    torch._dynamo.reset()
    compiled = torch.compile(case.function, **compile_arguments)
    our_state = copied(case.state)
    eager_state = copied(case.state)
    compared = 0
    calls = CALLS | dict.fromkeys(RESIZINGS if compile_arguments.get("dynamic") else (), (unchanged, others))
    for call_seed, (call, (weight_change, input_change)) in enumerate(calls.items(), seed):
        for state in (our_state, eager_state):
            overwritten(state, weight_change, call_seed)
        given = resized(case.inputs, RESIZINGS[call]) if call in RESIZINGS else case.inputs
        inputs = overwritten(copied(given), input_change, call_seed)
        state_before = copied(eager_state)
        try:
            expected = observed(case.function, eager_state, copied(inputs))
        except Exception as error:
            if call == "first":
                return EAGER_FAILS, first_line(error), compared
            eager_state = state_before
            continue  # these values are outside the operator's domain

        def run_rounded(seed: int, given: Any = (state_before, inputs)) -> list[Any]:
            # Without oneDNN, PyTorch has kernels of its own, some of which treat an infinity otherwise.
            with torch.backends.mkldnn.flags(enabled=seed % 2 == 0):
                return observed(case.function, *overwritten(copied(given), rounded, seed))

        try:
            found = difference(observed(compiled, our_state, copied(inputs)), expected, run_rounded)
        except Exception as error:
            found = first_line(error)
        if found:
            return DIFFERS, f"{call}: {found}", compared
        compared += 1
    return SAME, "", compared


def checked(case: Case, rng: random.Random, dynamic: bool | None) -> dict[str, Any]:
    """A row of the results."""
    seed = rng.randrange(1 << 30)
    options = OPTIONS | {"freezing": rng.choice(["auto", "auto", False])}
    with warnings.catch_warnings(record=True) as fallbacks:
        warnings.filterwarnings("always", "costmodel leaves")
        outcome, detail, calls = compare(case, seed, backend="costmodel", options=options, dynamic=dynamic)
    graphs = costmodel.compile_summary(clear=True)
    if outcome == SAME and fallbacks:
        outcome = FALLS_BACK
        detail = str(fallbacks[0].message)
    if outcome == DIFFERS and compare(case, seed, backend="eager", dynamic=dynamic)[:2] == (outcome, detail):
        outcome = DYNAMO_DIFFERS
    return {
        "outcome": outcome,
        "detail": detail,
        "calls": calls,
        "graphs": len(graphs),
        "operations": graphs["operations"].sum(),
        "ours": graphs["ours"].sum(),
        "pytorch": "; ".join(filter(None, graphs["pytorch"].unique())),
    }


def checked_without_us(case: Case, rng: random.Random, dynamic: bool | None) -> dict[str, Any]:
    """For a case that has ended the worker. If it ends this one too, the fault is PyTorch's."""
    compare(case, rng.randrange(1 << 30), backend="eager", dynamic=dynamic)
    return {"outcome": DIFFERS, "detail": "it crashes or hangs"}


@lru_cache(maxsize=1)
def cases_of(name: str, samples: int | None, seed: int) -> list[Case]:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)  # some samples draw their shapes from it
    return list(entries()[name](samples, random.Random(f"{seed} {name}")))


def run_case(check: Check, entry: tuple[str, int | None, int], position: int, dynamic: bool | None) -> dict[str, Any]:
    case = cases_of(*entry)[position]
    name, _, seed = entry
    signal.setitimer(signal.ITIMER_VIRTUAL, MAX_CPU_S)  # its signal ends the process
    return check(case, random.Random(f"{seed} {name} {case.sample} {case.form}"), dynamic)


class Worker:
    """Runs cases in another process, since extreme values make some of PyTorch's own operators crash or hang."""

    def __init__(self, dynamic: bool | None) -> None:
        self._dynamic = dynamic
        self._start()

    def outcome(self, entry: tuple[str, int | None, int], position: int) -> dict[str, Any]:
        for check in (checked, checked_without_us):
            try:
                return self._pool.submit(run_case, check, entry, position, self._dynamic).result()
            except BrokenProcessPool:
                self._start()
        return {"outcome": EAGER_FAILS, "detail": "it crashes or hangs"}

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _start(self) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))


def summary(rows: pd.DataFrame) -> pd.DataFrame:
    """For each form, the outcomes, and the shares of the compared cases that ran partly and wholly on our kernels."""
    table = pd.crosstab(rows["form"], rows["outcome"])
    table = table.reindex(columns=[SAME, DIFFERS, FALLS_BACK, DYNAMO_DIFFERS, EAGER_FAILS], fill_value=0)
    compared = rows[rows["outcome"] != EAGER_FAILS]
    on_kernels = compared["ours"] > 0
    table["calls"] = compared.groupby("form")["calls"].sum()
    table["on our kernels"] = on_kernels.groupby(compared["form"]).mean().round(3)
    table["wholly"] = (on_kernels & (compared["pytorch"] == "")).groupby(compared["form"]).mean().round(3)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--names", nargs="+", default=[], help="entries to run, such as softmax or nn.Conv2d")
    parser.add_argument("--random", type=int, default=0, help="how many entries to draw besides. With neither, all run")
    parser.add_argument("--samples", type=int, help="how many to draw from each entry; all by default")
    parser.add_argument("--dynamic", action="store_const", const=True, help="compile for any sizes, and vary them")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/differential.csv"), help="gets a row for each case")
    options = parser.parse_args()
    known = entries()
    if unknown := set(options.names) - known.keys():
        parser.error(f"the databases have no entry {min(unknown)!r}")
    drawn = random.Random(options.seed).sample(sorted(known), min(options.random, len(known)))
    names = list(dict.fromkeys([*options.names, *drawn] or known))
    if options.dynamic:  # these do not check their operands' sizes, so eager PyTorch would write outside them
        names = [name for name in names if "native_batch_norm" not in name and "_batch_norm_with" not in name]
    options.out.parent.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)  # a forked child cannot use its parent's OpenMP threads
    rows = []
    with closing(Worker(options.dynamic)) as worker, progress_bars() as progress:
        for done, name in enumerate(names):
            progress("Comparing", done, len(names))
            entry = (name, options.samples, options.seed)
            for position, case in enumerate(cases_of(*entry)):
                row = {"name": name, "sample": case.sample, "form": case.form, **worker.outcome(entry, position)}
                if row["outcome"] in (DIFFERS, FALLS_BACK):
                    print(f"{name}, sample {case.sample}, {case.form}: {row['detail']}", flush=True)
                rows.append(row)
            pd.DataFrame(rows).to_csv(options.out, index=False)
    table = summary(pd.DataFrame(rows))
    print(table.to_string())
    sys.exit(1 if table[DIFFERS].any() else 0)


if __name__ == "__main__":
    main()
