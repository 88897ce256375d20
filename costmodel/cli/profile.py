"""`costmodel profile`"""

from collectors.files import write_text
from costmodel.cli.display import progress_bars, show_table
from costmodel.cli.latency_plots import plot_profile
from costmodel.cli.options import Options
from costmodel.cli.selection import module_file
from costmodel.latency.profiling import profile

SHOWN_LAYERS = 15


def run(options: Options) -> None:
    calls = options.whole("calls", 1)
    out = options.own_output()
    path = options.path("module")
    found = module_file(path)
    with progress_bars() as progress:
        progress("Compiling and timing", 0, 1)
        layers = profile(found["MODULE"], found["INPUTS"], options=found.get("COMPILE_OPTIONS"), calls=calls)
    measured_ms, predicted_ms = layers[["measured_us", "predicted_us"]].sum() / 1e3
    title = f"{path.stem}: {measured_ms:.3f} ms measured, {predicted_ms:.3f} ms predicted"
    write_text(out / "profile.csv", layers.to_csv(index=False))
    plot_profile(layers, title, out / "profile.png")
    longest = layers.nlargest(SHOWN_LAYERS, "measured_us")
    show_table(longest[["module", "layer", "runs_in", "measured_us", "predicted_us"]], title)
    print(f"Wrote profile.csv and profile.png in {out}")
