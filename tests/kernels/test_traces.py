import json

import numpy as np
import pytest

from costmodel.data.schedules import recorded_schedule
from costmodel.devices.log_names import named_device
from costmodel.models.features import Lowered
from costmodel.models.structure import NESTS, READS, edge_arrays, nodes, tokens
from costmodel.tasks.operators import RecordedTask

V100 = named_device("tesla-v100-sxm2", gpu=True)


def ansor(spatial, reduced):
    """The usual GPU sketch: stage 2 is tiled in a local cache, and reads stages 0 and 1 through shared memory."""
    count, steps = len(spatial), [["CHW", 2, "local"]]
    starts = np.cumsum([0] + [len(factors) for factors in spatial + reduced]).tolist()
    steps += [["SP", 2, at, int(np.prod(f)), f[1:], 1] for at, f in zip(starts, spatial + reduced, strict=False)]
    steps += [["FSP", 3, 4 * axis, 1 + axis, 3] for axis in range(count)]
    steps += [["RE", 3, [4 * axis + level for level in range(4) for axis in range(count)]], ["CA", 2, 3, 3 * count - 1]]
    steps += [["CHR", 1, "shared", [2]], ["CA", 2, 3, 6], ["CHR", 0, "shared", [3]], ["CA", 1, 4, 6]]
    for at, annotation in enumerate((5, 4, 6)):
        steps += [["FU", 5, list(range(at, at + count))], ["AN", 5, at, annotation]]
    for stage, vector in ((3, 2), (1, 4)):
        steps += [["FU", stage, [0, 1]], ["SP", stage, 0, 999, [vector], 1], ["AN", stage, 1, 2]]
        steps += [["FFSP", stage, 0, list(range(1, count + 1)), 1, 1], ["AN", stage, 1, 6]]
    return "ansor", [*steps, ["PR", 4, 0, "auto_unroll_max_step$512"]]


def meta_schedule(spatial, reduced):
    axes, decisions = "ijk", []
    steps = [["GetBlock", [], ["dense", "main"], ["b"]], ["GetLoops", ["b"], [], list(axes)]]
    for axis, factors in zip(axes, spatial + reduced, strict=True):
        values, loops = ([f"{prefix}{axis}{at}" for at in range(len(factors))] for prefix in ("v", ""))
        decisions.append([len(steps), factors])
        steps += [["SamplePerfectTile", [axis], [len(factors), 64], values], ["Split", [axis, *values], [1], loops]]
    steps.append(["Reorder", ["i0", "j0", "i1", "j1", "i2", "j2", "k0", "k1", "i3", "j3", "k2", "i4", "j4"], [], []])
    for level, axis in enumerate(("blockIdx.x", "vthread.x", "threadIdx.x")):
        steps += [["Fuse", [f"i{level}", f"j{level}"], [1], [axis]], ["Bind", [axis], [axis], []]]
    for operand, (cache, vector) in enumerate((("x", 4), ("w", 2))):
        steps += [["CacheRead", ["b", ["b"]], [operand, "shared"], [cache]], ["ComputeAt", [cache, "k0"], [1, -1], []]]
        steps += [["GetLoops", [cache], [], ["l0", "l1"]], ["Split", ["l1", "None", 64, vector], [1], ["p", "q", "r"]]]
        steps += [["Vectorize", ["r"], [], []], ["Bind", ["q"], ["threadIdx.x"], []]]
    decisions.append([len(steps), 2])
    steps += [["SampleCategorical", [], [[0, 16, 512], [0.3, 0.3, 0.4]], ["u"]]]
    return "metaschedule", [[*steps, ["Annotate", ["b", "u"], ["meta_schedule.unroll_explicit"], []]], decisions]


def lowered(*programs, sizes=()):
    task = RecordedTask(label="op", sizes=tuple(enumerate(sizes)))
    return Lowered.of(task, V100, [recorded_schedule(family, json.dumps(steps)) for family, steps in programs])


def by_name(parts, field):
    return {part.name: np.asarray(getattr(part, field)).item() for part in parts}


MATMUL = [[8, 2, 4, 1, 4], [5, 1, 16, 2, 2]], [[32, 4, 2]]


@pytest.mark.parametrize("logged", [ansor, meta_schedule])
def test_steps_give_threads_blocks_footprints_and_reuse(logged):
    programs = lowered(logged(*MATMUL))
    ((_, _, plan),) = programs.parts
    trips, sizes, reuse = by_name(plan.loops, "trips"), *(by_name(plan.storage, f) for f in ("size_bytes", "reuse"))
    assert (trips["threads"], trips["vthreads"], trips["k_blocks"]) == (64, 2, 32)
    assert plan.facts["blocks_per_unit"] == 40 / 80
    assert (sizes["x_tile"], sizes["w_tile"], sizes["sums"]) == (4 * 32 * 8, 4 * 64 * 8, 4 * 32)
    assert (sizes["x"], reuse["x"], reuse["w"]) == (4 * 256 * 256, 5, 8)
    assert (plan.knobs["vector.0"], plan.knobs["vector.1"], plan.knobs["unroll"]) == (4, 2, 512)
    # A warp is 2 rows of 16 threads. Its rows of x lie 32 words apart, and its columns of w 4.
    assert [plan.facts[name] for name in ("x_words", "x_conflicts", "w_words", "w_conflicts")] == [2, 2, 16, 2]
    assert plan.facts["store_sectors"] == 16
    assert np.allclose(np.ravel(tokens(plan)["knob.spatial0"]), np.log2(1 + np.array([5, 1, 16, 2, 2])))
    names = list(nodes(plan))
    edges = {(names[a], names[b], kind) for a, b, kind in edge_arrays(programs)["edges"][0]}
    assert edges >= {("loop.threads", "loop.k_blocks", NESTS), ("storage.x_tile", "operation.multiply", READS)}


@pytest.mark.parametrize(("side", "span"), [(28, 4 + 2), (56, 3 * 2 + 3)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_an_images_tile_has_its_halo(side, span, channels_last):
    batch, channels, rows, depth, taps = [2, 1, 1, 1, 1], [1, 1, 8, 1, 2], [7, 1, 2, 1, 2], [4, 1, 5], [1, 1, 3]
    axes = ([batch, channels, rows, rows], [depth, taps, taps])
    axes = ([batch, rows, rows, channels], [taps, taps, depth]) if channels_last else axes
    sizes = by_name(lowered(ansor(*axes), sizes=(2, 20, side, side, 16)).parts[0][2].storage, "size_bytes")
    assert (sizes["x_tile"], sizes["w_tile"]) == (4 * 5 * span * span, 4 * 16 * 5 * 9)


def test_programs_are_planned_together_as_they_would_be_alone():
    other = [[2, 1, 32, 2, 2], [20, 4, 1, 1, 4]], [[256, 1, 1]]
    plain = "ansor", [["FU", 1, [0, 1]], ["SP", 1, 0, 1000, [48], 1], ["AN", 1, 0, 5], ["AN", 1, 1, 6]]
    programs = [ansor(*MATMUL), plain, ansor(*other)]
    together = lowered(*programs)
    names = sorted(together.feature_names())
    assert len(together.parts) == 2
    np.testing.assert_array_equal(together.features(names), np.vstack([lowered(p).features(names) for p in programs]))
    assert by_name(together.parts[1][2].loops, "fill")["kernel0_threads"] == 48 / 64


@pytest.mark.parametrize(
    "steps", [[["AN", 10**9, 0, 5]], [["FSP", 0, 0, 7, 1]], [["CA", 0, 0, 1], ["SP", 0, 0, 8, [2, 2], 1]], [["AN"]]]
)
def test_steps_that_make_no_sense_leave_their_decisions(steps):
    with pytest.warns(UserWarning, match="cannot be replayed"):
        assert lowered(("ansor", steps)).estimate_us() == [1]


def test_a_device_is_known_by_its_model_and_never_by_a_format():
    assert (V100.units, named_device("nvidia-geforce-rtx-2080-ti", True).arch) == (80, "sm_75")
    assert [named_device(name, True).units for name in ("a100-t4", "run-t4", "tesla-t4", "a1000")] == [108, 0, 40, 0]
