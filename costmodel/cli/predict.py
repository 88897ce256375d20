"""`costmodel predict`: adds predicted latencies to a table of programs."""

from collectors.errors import UserError
from costmodel.cli.display import progress_bars
from costmodel.cli.options import Options
from costmodel.data.program_files import LINE_INDEX, read_programs, require_known_format, write_programs
from costmodel.models.experiments import predict_table
from costmodel.models.registry import known_device, load_model


def run(options: Options) -> None:
    source = options.path("programs")
    out = options.own_output(is_file=True)
    require_known_format(out)
    model = options.model()
    device = known_device(options.text("device"), model)
    table = read_programs(source)
    if table.index.name == LINE_INDEX and out.exists() and out.samefile(source):
        raise UserError(f"writing to {source} would lose its titles and comments; set out= to another file")
    with progress_bars() as progress:
        predicted = predict_table(load_model(model, device.kind), table, device, progress)
    write_programs(predicted, out)
    print(f"Wrote {len(predicted):,} predictions for {device.name} to {out}")
