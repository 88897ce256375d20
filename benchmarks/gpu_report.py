"""Proves the product on a GPU in one run, and writes one report. It needs no network.

Each stage is a command with a time limit of its own, so one that fails or hangs hides nothing of the others.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from collectors.files import write_text
from collectors.platforms import platform_of
from collectors.targets import find_targets

ROOT = Path(__file__).absolute().parents[1]
GRACE_S = 3  # between asking a stage to stop and killing it
REHEARSAL_LIMIT_S = 600  # a rehearsal shows that the stages run, however busy the host is
SHOWN_ERROR_LINES = 30
REHEARSAL_NOTICE = "**This is a rehearsal on a CPU, at tiny sizes. No time in it is a measurement of a GPU.**"


@dataclass(frozen=True)
class Stage:
    title: str
    limit_s: int
    command: str  # Python's arguments. {out} stands for the stage's folder
    rehearsal: str  # the arguments that follow those in a rehearsal
    environment: dict[str, str] = field(default_factory=dict)


# In order of value. The limits and their grace add up to under nine minutes.
STAGES = {
    "tests": Stage(
        "The GPU tests",
        100,
        "-m pytest -m 'gpu or hopper' -n 8 -q --tb=short -p no:cacheprovider",
        "-n 0 tests/kernels/test_cuda.py",
    ),
    "vendor": Stage(
        "Tuning against cuBLAS, cuBLASLt and cuDNN",
        125,
        "benchmarks/vendor.py --every 4 --out {out}",
        "--device cpu --tasks linear-8x16x32 --trials 2 --rounds 1 --model analytic",
    ),
    "host": Stage("The host's time for a call", 25, "benchmarks/host_time.py", "--device cpu --calls 10"),
    "network": Stage(
        "Compiled networks",
        110,
        "benchmarks/networks.py --device cuda --at-once --networks resnet-50 bert-base --out {out}",
        "--device cpu --networks examples/network.py --contenders eager --rounds 1 --sequences 0",
    ),
    "wide": Stage(
        "wgmma_wide beside the other families",
        50,
        "benchmarks/family.py --family wgmma_wide",
        "--device cpu --family dot --tasks linear-8x16x32 --programs 2",
        {"COSTMODEL_UNPROVEN": "1"},
    ),
    "rate": Stage(
        "The rate of collection",
        55,
        "benchmarks/collection.py --every 6 --kernel-share 0.15",
        "--device cpu --tasks linear-8x16x32 --programs 2",
    ),
    "records": Stage(
        "Records that the shipped dataset lacks",
        45,
        "benchmarks/missing_records.py --seconds 30 --out {out}",
        "--device cpu --tasks softmax-4x32 --programs 2",
    ),
}


@dataclass(frozen=True)
class Outcome:
    command: str
    verdict: str  # "passed", or how it failed
    seconds: float
    output: str


def run_stage(stage: Stage, folder: Path, rehearsal: bool) -> Outcome:
    """A rehearsal's files are thrown away, so that none is taken for a GPU's records."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+", errors="replace") as output:
        text = f"{stage.command} {stage.rehearsal}" if rehearsal else stage.command
        arguments = [word.replace("{out}", scratch if rehearsal else str(folder)) for word in shlex.split(text)]
        limit_s = REHEARSAL_LIMIT_S if rehearsal else stage.limit_s
        errors = Path(scratch, ".errors")
        start = time.perf_counter()
        with errors.open("w") as error_file:
            process = subprocess.Popen(
                [sys.executable, "-u", *arguments],
                cwd=ROOT,
                env=os.environ | stage.environment,
                stdout=output,
                stderr=error_file,
                start_new_session=True,
            )
            verdict = _wait_for(process, limit_s)
        output.seek(0)
        lines = output.read().splitlines()
        if verdict != "passed":
            lines += errors.read_text(errors="replace").splitlines()[-SHOWN_ERROR_LINES:]
    return Outcome(shlex.join(["python", *arguments]), verdict, time.perf_counter() - start, "\n".join(lines))


def _wait_for(process: subprocess.Popen[bytes], limit_s: float) -> str:
    try:
        status = process.wait(limit_s)
        return "passed" if status == 0 else f"failed with status {status}"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)  # so that it prints and stores what it has
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_S)
        return f"stopped at its limit of {limit_s:g} s"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def report(heading: str, outcomes: dict[str, Outcome]) -> str:
    lines = [heading, "", "| Stage | Outcome | Seconds |", "| --- | --- | --- |"]
    lines += [f"| {name} | {outcome.verdict} | {outcome.seconds:.0f} |" for name, outcome in outcomes.items()]
    for name, outcome in outcomes.items():
        lines += ["", f"## {STAGES[name].title}", "", f"    {outcome.command}", ""]
        lines += [f"    {line}".rstrip() for line in outcome.output.splitlines()]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"any of {', '.join(STAGES)}; by default all")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at tiny sizes")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-report"))
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"there is no stage {min(unknown)!r}, only {', '.join(STAGES)}")
    heading = f"# GPU report\n\n{REHEARSAL_NOTICE}"
    if not options.rehearse:
        target = find_targets()[0]
        if platform_of(target.device).is_host:
            parser.error("no GPU is usable; `costmodel doctor` says why, and --rehearse runs the stages on the CPU")
        heading = f"# GPU report\n\n{target.device.model}, driver {target.driver}, {datetime.now(UTC):%Y-%m-%d}."
    out = options.out.absolute()
    outcomes = {}
    for name in options.stages or STAGES:
        print(f"{STAGES[name].title}: ", end="", flush=True)
        outcomes[name] = run_stage(STAGES[name], out / name, options.rehearse)
        print(f"{outcomes[name].verdict}, in {outcomes[name].seconds:.0f} s", flush=True)
        write_text(out / "report.md", report(heading, outcomes))
    print(f"The report is {out / 'report.md'}")
    sys.exit(any(outcome.verdict != "passed" for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
