"""The CUDA back end. CuPy is imported only when something is launched, so spaces and plans need no GPU."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import collectors.cuda
from collectors.builder import Builder, Executable
from collectors.device import Target
from collectors.program import Launcher, Source
from costmodel.backends.cuda.mma import Mma
from costmodel.backends.cuda.nest import CudaNest
from costmodel.backends.cuda.rows import CudaRows
from costmodel.backends.cuda.rules import RULES
from costmodel.backends.cuda.simt import Simt
from costmodel.backends.cuda.wgmma import Wgmma
from costmodel.backends.cuda.wgmma_wide import WgmmaWide
from costmodel.backends.interface import Backend, Caller, HostCosts, ReplaySizing, TaskSizing
from costmodel.backends.timing import Timer
from costmodel.kernels.parameters import Parameter
from costmodel.kernels.plan import Column, Plan
from costmodel.tasks.operators import GemmOperator

# These add knobs that have not run on hardware, so they are offered only on request.
UNPROVEN = ("wgmma_wide",) if os.environ.get("COSTMODEL_UNPROVEN") == "1" else ()


class CudaBackend(Backend):
    kind = "cuda"
    language = "cuda"
    source_suffix = "cu"
    dtypes = ("float16", "bfloat16", "float32")
    families = (Mma(), Wgmma(), WgmmaWide(), Simt(), CudaRows(), CudaNest())
    gemm_tiers = (("mma", "wgmma", *UNPROVEN), ("simt",))  # CUDA cores are no match for tensor cores
    row_family = "cuda_rows"
    nest_family = "cuda_nest"
    space_rules = RULES
    shipped_models = "gpu"
    default_models = ("transformer",)
    library_time_ratio = 1.0
    compares_every_operator = True
    min_compared_us = 0
    calls_per_timing = 4
    replay_sizing = ReplaySizing(target_flops=2e11, min_launches=2, flops_per_weight=400, custom_kernel_bytes=256 << 20)
    task_sizing = TaskSizing(
        adapt_max_flops=2e10, probe_gemm_side=2048, probe_stream_values=1 << 26, demo_programs={128: 96, 1024: 96}
    )
    # The GPU works while the host launches, so only a call into PyTorch adds time.
    host_costs = HostCosts(
        library_bytes_per_cycle=8, library_flops_per_cycle=1500, call_us={"model": (0, 0), "roofline": (4, 4)}
    )

    def gemm_facts(self, task: GemmOperator, plan: Plan) -> dict[str, Column]:
        fills = {loop.name: loop.fill for loop in plan.loops}
        wait = next(operation for operation in plan.operations if operation.name == "wait")
        return {
            "fill": fills["parallel_rows"] * fills["parallel_columns"],
            "rows": task.mnk[0],
            "row_bytes": plan.knobs["bk"] * task.item_bytes,
            "in_flight_bytes": wait.reads["w_tile"],
        }

    def target_name(self, target: Target) -> str:
        partition = f"/{target.partition_sms}sm" if target.partition_sms else ""
        return f"cuda:{target.ordinal}{partition}"

    def array_device(self, target: Target) -> str:
        return f"cuda:{target.ordinal}"

    def bind(self, executable: Executable, target: Target) -> list[Launcher]:
        from collectors.cuda.launcher import CudaLauncher

        return [CudaLauncher(binary, launch, target) for binary, launch in executable.steps]

    def caller(self, executable: Executable, parameters: Sequence[Parameter], target: Target) -> Caller:
        from costmodel.backends.cuda.caller import CudaCaller

        return CudaCaller(executable, parameters, target).run

    def standalone_files(self, sources: Mapping[str, Source], steps: Sequence[Mapping[str, Any]]) -> dict[str, bytes]:
        support = ["function.py", "capture.py"]
        if any(argument["kind"] == "TensorMap" for step in steps for argument in step["arguments"]):
            support.append("tensor_map.py")
        paths = {name: Path(collectors.cuda.__file__).with_name(name) for name in support}
        paths["launcher.py"] = Path(__file__).with_name("standalone.py")
        for name, source in sources.items():
            paths[f"{Path(name).stem}.cubin"] = Path(Builder().require(source).path)
        return {name: path.read_bytes() for name, path in paths.items()}

    def timer(self, target: Target) -> Timer:
        from costmodel.backends.cuda.timer import graph_timer

        return graph_timer(target)

    def synchronize(self) -> None:
        if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
            sys.modules["torch"].cuda.synchronize()
        if "cupy" in sys.modules and sys.modules["cupy"].is_available():
            sys.modules["cupy"].cuda.runtime.deviceSynchronize()
