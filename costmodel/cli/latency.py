"""`costmodel latency`"""

from collectors.files import write_text
from costmodel.cli.display import show_table
from costmodel.cli.options import Options
from costmodel.cli.plots import plot_layers
from costmodel.cli.selection import user_module
from costmodel.graphs.modules import predict_latency


def run(options: Options) -> None:
    module, inputs = user_module(options.path("module"))
    device, out = options.text("device").lower(), options.own_output()
    layers = predict_latency(
        module,
        inputs,
        device=device,
        model=options.model() if options.given("model") else None,
        dtype=options.text("dtype") if options.given("dtype") else None,
    )
    kinds = layers.groupby(["layer", "source"])["predicted_us"].agg(count="size", predicted_us="sum").reset_index()
    title = f"Predicted for {device}: {layers['predicted_us'].sum() / 1e3:,.2f} ms"
    show_table(kinds.sort_values("predicted_us", ascending=False), title)
    write_text(out / "layers.csv", layers.to_csv(index=False))
    plot_layers(layers, title, out / "layers.png")
    print(f"Wrote layers.csv and layers.png in {out}")
