"""`costmodel latency`"""

from typing import Any

import pandas as pd

from collectors.errors import UserError
from collectors.files import write_text
from costmodel.cli.display import show_table
from costmodel.cli.latency_plots import plot_devices, plot_layers
from costmodel.cli.options import Options
from costmodel.cli.selection import user_module
from costmodel.kernels.library import library_kernel
from costmodel.latency import RUNTIMES, hugging_face
from costmodel.latency.eager import kernel_table
from costmodel.latency.prediction import eager_gpu, latency_tables
from costmodel.models.registry import known_device
from costmodel.tasks import names
from costmodel.tasks.dtypes import dtype_name

SUBJECTS = ("module", "huggingface", "task")
SHOWN_LAYERS = 12
US_PER_MS = 1e3

Tables = dict[str, pd.DataFrame]  # by device


def run(options: Options) -> None:
    subjects = [name for name in SUBJECTS if options.given(name)]
    if len(subjects) != 1:
        raise UserError("say what to predict, with one of module=FILE.py, huggingface=NAME and task=NAME")
    (subject,) = subjects
    runtime = "costmodel" if subject == "module" else "pytorch"
    if options.given("runtime"):
        runtime = options.choice("runtime", RUNTIMES)
    for name in ("batch", "tokens", "context"):
        if subject != "huggingface" and options.given(name):
            raise UserError(f"{name}= applies only to huggingface=")
    devices = [options.device(name) for name in options.items("device")]
    if not devices:
        raise UserError("device= lists no device")
    out = options.own_output()
    tables = (_task_tables if subject == "task" else _module_tables)(options, devices, runtime)
    if any(table.empty for table in tables.values()):
        raise UserError("the module launches no kernel for these inputs")

    layers = pd.concat([table.assign(device=device) for device, table in tables.items()], ignore_index=True)
    summary = pd.DataFrame([_summary(device, table) for device, table in tables.items()])
    write_text(out / "layers.csv", layers.to_csv(index=False))
    write_text(out / "devices.csv", summary.to_csv(index=False))
    first_device, first_table = next(iter(tables.items()))
    title = f"Predicted for {first_device}: {_duration(first_table['predicted_us'].sum())}"
    plot_layers(first_table, title, out / "layers.png")
    whose = "eager PyTorch" if runtime == "pytorch" else "our kernels"
    plot_devices(layers, f"Predicted, with {whose}", out / "devices.png")

    if subject != "task":
        show_table(_longest_layers(first_table), title)
    show_table(_readable(summary), f"Predicted for {', '.join(tables)}, with {whose}")
    print(f"Wrote layers.csv, layers.png, devices.csv and devices.png in {out}")


def _model_and_dtype(options: Options) -> tuple[Any, str | None]:
    model = options.model() if options.given("model") else None
    return model, dtype_name(options.text("dtype")) if options.given("dtype") else None


def _task_tables(options: Options, devices: list[str], runtime: str) -> Tables:
    if options.switch("autocast"):
        raise UserError("autocast= applies only to a module; a task takes dtype=")
    model, dtype = _model_and_dtype(options)
    if runtime == "pytorch":
        kernel = library_kernel(options.text("task"), dtype or "float16")
        return {gpu.name: kernel_table(kernel, gpu, model) for gpu in map(eager_gpu, devices)}
    from costmodel.latency.compiled import task_table  # it loads the graph passes

    task = names.task(options.text("task"), dtype)
    described = [known_device(name, model) for name in devices]
    return {device.name: task_table(task, device, model) for device in described}


def _module_tables(options: Options, devices: list[str], runtime: str) -> Tables:
    if options.given("module"):
        module, inputs = user_module(options.path("module"))
        keywords = None
    else:
        path = options.path("huggingface")
        config = hugging_face.read_config(str(path) if path.exists() else options.text("huggingface"))
        module = hugging_face.build_model(config)
        inputs = ()
        minimums = {"batch": 1, "tokens": 1, "context": 0}
        sizes = {name: options.whole(name, minimum) for name, minimum in minimums.items() if options.given(name)}
        keywords = hugging_face.example_inputs(module, **sizes)
    model, dtype = _model_and_dtype(options)
    return latency_tables(module, inputs, keywords, devices, model, dtype, runtime, options.switch("autocast"))


def _summary(device: str, table: pd.DataFrame) -> dict[str, Any]:
    return {
        "device": device,
        **table[["predicted_us", "low_us", "high_us", "kernel_us"]].sum(),
        "bound": _main_value(table, "bound"),
        "source": _main_value(table, "source"),
        **table.attrs,
    }


def _main_value(table: pd.DataFrame, column: str) -> str:
    """The value whose rows take the most time."""
    return str(table.groupby(column)["predicted_us"].sum().idxmax())


def _readable(summary: pd.DataFrame) -> pd.DataFrame:
    intervals = zip(summary["low_us"], summary["high_us"], strict=True)
    columns = {
        "device": summary["device"],
        "time": summary["predicted_us"].map(_duration),
        "interval": [f"{_duration(low_us)} to {_duration(high_us)}" for low_us, high_us in intervals],
        "bound": summary["bound"],
        "source": summary["source"],
    }
    if "fits" in summary:
        columns["fits"] = summary["fits"].map({True: "yes", False: "NO"})
    return pd.DataFrame(columns)


def _longest_layers(table: pd.DataFrame) -> pd.DataFrame:
    kinds = table.groupby(["layer", "source"])["predicted_us"].agg(count="size", predicted_us="sum").reset_index()
    return kinds.nlargest(SHOWN_LAYERS, "predicted_us")


def _duration(us: float) -> str:
    return f"{us:.1f} µs" if us < US_PER_MS else f"{us / US_PER_MS:,.2f} ms"
