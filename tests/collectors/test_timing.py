import fcntl
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pynvml
import pytest

import costmodel
from collectors.background import in_background
from collectors.bench import Probe, Replay, measure, time_replays
from collectors.builder import Builder
from collectors.check_data import Buffer, CheckData, relative_error
from collectors.collector import Collector
from collectors.cpu.bench import CpuBench
from collectors.cuda.nvml import ClockReader
from collectors.files import locked
from collectors.measurement import CacheMode, Clocks, Measurement, Status, pooled
from collectors.platforms import platform_of
from collectors.targets import find_targets
from costmodel.programs import catalog
from tests import support

PRELUDE = "".join(f"#include <{name}.h>\n" for name in ("fcntl", "stdio", "stdlib", "sys/file", "sys/mman", "unistd"))


def scripted(times, probes=(), clocks=None):
    """A bench that replays these times. A negative one was stalled."""
    times, probes = iter(times), iter(probes)
    return SimpleNamespace(
        replay=lambda count, meanwhile: [Replay(abs(time := next(times)), time < 0) for _ in range(count)],
        probe_us=lambda: next(probes, 10),
        select=lambda *_: None,
        launch_once=lambda: None,
        take_error=lambda: 0.0,
        clocks=lambda fresh=False: clocks,
    )


@pytest.mark.parametrize(
    ("times", "probes", "kept", "flags"),
    [
        ([5, 5, 5], [], (5, 5, 5), ()),
        ([-90, -80, 5, 5, 5], [], (5, 5, 5), ()),
        ([9, 9, 5, 5, 5], [], (9, 9, 5, 5, 5), ()),
        ([8, 8, 8, 5, 5, 5], [16], (5, 5, 5), ()),
        ([8] * 9, [16] * 3, (8,) * 9, ("busy",)),
        ([5] + [-90] * 8, [], (5,), ("stalled",)),
    ],
)
def test_disturbed_replays_are_repeated_or_flagged(times, probes, kept, flags):
    runs, _, found = time_replays(scripted(times, probes), Probe(1.25, [10]))
    assert (runs, found) == (kept, flags)


def test_a_lasting_slowdown_never_comes_to_look_usual():
    probe = Probe(1.25, [10])
    assert all(probe.is_slow(20) for _ in range(1000))


@pytest.mark.parametrize(("reason", "flags"), [("power_cap", ()), ("hardware_thermal", ("throttled",))])
def test_throttling_is_recorded_and_flagged(reason, flags):
    clocks = Clocks(1200, 2619, (reason,))
    result = measure(scripted([5] * 3, clocks=clocks), Probe(1.25, [10]), None, 1e-3, lambda seconds: None)
    assert (result.clocks, result.flags) == (clocks, flags)


def test_nvml_readings_are_decoded(monkeypatch):
    answers = {
        "nvmlInit": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "580.1",
        "nvmlDeviceGetHandleByUUID": {"GPU-1": "handle"}.get,
        "nvmlDeviceGetClockInfo": lambda handle, clock: {pynvml.NVML_CLOCK_SM: 1755, pynvml.NVML_CLOCK_MEM: 2619}[
            clock
        ],
        "nvmlDeviceGetCurrentClocksEventReasons": lambda handle: (
            pynvml.nvmlClocksEventReasonGpuIdle
            | pynvml.nvmlClocksEventReasonSwPowerCap
            | pynvml.nvmlClocksEventReasonHwThermalSlowdown
        ),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    assert ClockReader("GPU-1").read() == Clocks(1755, 2619, ("power_cap", "hardware_thermal"))


def test_pooling_prefers_failures_then_sound_timings():
    sound, doubted = (
        Measurement(status=Status.OK, runs_us=(1, 2)),
        Measurement(status=Status.OK, runs_us=(9,), flags=("busy",)),
    )
    assert pooled([doubted, sound, sound]) == replace(sound, runs_us=(1, 2, 1, 2))
    assert pooled([sound, Measurement(status=Status.CRASHED)]).status == "crashed"


def test_a_stopped_process_does_not_count_as_the_kernels_time():
    # The worker is really stopped, once in each replay of eight launches.
    stop = """static int calls;
      if (calls++ % 8 == 1) {
        char line[99];
        sprintf(line, "kill -STOP %d; sleep 0.05; kill -CONT %d", getpid(), getpid());
        if (system(line)) abort(); }"""
    task = support.doubling([stop], prelude=PRELUDE)
    with Collector(find_targets("cpu:1")[0]) as collector:
        data = replace(catalog.check_data(task, collector.target.device), launches=8)
        (result,) = collector.measure(data, support.programs(task, collector.target.device))
    assert (result.status, result.flags) == ("ok", ("stalled",))


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs the scheduler's statistics")
def test_a_rival_for_the_core_gets_the_row_flagged(collector):
    # The rival inherits the one core that the worker's main thread is bound to, and each launch makes way for it.
    rival = """static volatile long* beats;
      if (!beats) {
        beats = mmap(0, sizeof *beats, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        if (!fork()) for (;;) ++*beats;
      }
      for (long seen = *beats; *beats == seen;) {}"""
    (result,) = support.measure(collector, support.doubling([rival], prelude=PRELUDE))
    assert result.status == "ok" and "stalled" in result.flags


@pytest.mark.parametrize(("cache", "copies"), [(CacheMode.COLD, 4), (CacheMode.WARM, 1)])
def test_only_cold_replays_empty_the_cache_and_change_tensors(cpu, cache, copies):
    data = np.zeros(1 << 20, np.float32)
    buffers = Buffer(dtype=data.dtype, initial=data), Buffer(dtype=data.dtype, expected=data)
    bench = CpuBench(cpu, Builder().require(platform_of(cpu.device).harness(cpu.device)))
    bench.load(CheckData(buffers=buffers, tolerance=0, launches=4), cache)
    task = support.doubling([""])
    program = catalog.program(task, catalog.space(task, cpu.device)[0], cpu.device)
    bench.select(*Builder().link([program]))
    evicted = []
    bench._harness = SimpleNamespace(replay=lambda *arguments: evicted.append(arguments[6]))
    bench.replay(3)
    assert len({launch.arguments[0] for (launch,) in bench._launches}) == copies
    assert min(evicted) > cpu.device.l2_bytes if cache is CacheMode.COLD else evicted == [0] * 4


@pytest.fixture
def own_lock(tmp_path, monkeypatch):
    monkeypatch.setenv("COSTMODEL_LOCKS", str(tmp_path))


def test_the_device_is_locked_whenever_a_program_runs(own_lock, collector):
    try_lock = f"""int lock = open("{collector.target.lock_path}", O_RDWR);
      if (lock < 0 || !flock(lock, LOCK_SH | LOCK_NB)) abort();
      close(lock);"""
    (result,) = support.measure(collector, support.doubling([try_lock], prelude=PRELUDE))
    assert result.status == "ok"


def test_a_job_waits_while_another_holds_the_device(own_lock, collector, monkeypatch):
    refused = threading.Event()
    flock = fcntl.flock

    def noticing_flock(file, operation):
        try:
            flock(file, operation | fcntl.LOCK_NB)
        except BlockingIOError:
            refused.set()
            flock(file, operation)

    with locked(collector.target.lock_path):
        monkeypatch.setattr(fcntl, "flock", noticing_flock)
        measuring = in_background(lambda: support.measure(collector, support.doubling([""])))
        support.wait_until(lambda: refused.is_set() or measuring.done())
        assert not measuring.done()
    assert measuring.result()[0].status == "ok"


def test_one_interrupted_launch_does_not_count(collector):
    # One launch in each replay of eight spins for 20 ms.
    spin = """static int calls;
      if (calls++ % 8 == 1) for (clock_t end = clock() + CLOCKS_PER_SEC / 50; clock() < end;) {}"""
    task = support.doubling([spin], prelude="#include <time.h>\n")
    data = replace(catalog.check_data(task, collector.target.device), launches=8)
    (result,) = collector.measure(data, support.programs(task, collector.target.device))
    assert result.latency_us < 20_000 / 8 / 2


@pytest.mark.parametrize(("cache", "copies"), [(CacheMode.COLD, 8), (CacheMode.WARM, 1)])
def test_cold_launches_have_their_own_packed_weights(cpu, cache, copies):
    task = costmodel.task("linear-16x64x64-frozen", "float32")
    built = (Builder().link([catalog.program(task, each, cpu.device)])[0] for each in catalog.space(task, cpu.device))
    program = next(program for program in built if program.prepared)
    data = catalog.check_data(task, cpu.device)
    bench = CpuBench(cpu, Builder().require(platform_of(cpu.device).harness(cpu.device)))
    bench.load(data, cache)
    bench.select(program)
    bench.launch_once()
    bench.replay(1)
    packed_argument = program.steps[-1][1].arguments.index(*program.prepared)
    assert len({launches[-1].arguments[packed_argument] for launches in bench._launches}) == copies
    for copy in bench._copies:
        assert relative_error(copy[-1].bytes.view(np.float32), data.buffers[-1]) <= data.tolerance
