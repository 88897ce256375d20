"""`costmodel predict`: adds predicted latencies to a table of programs."""

import pandas as pd
import pyarrow as pa

from collectors.errors import DatasetError
from collectors.files import replacing
from costmodel.cli.display import progress_bars
from costmodel.cli.options import Options
from costmodel.models.experiments import predict_table
from costmodel.models.registry import known_device, load_model


def run(options: Options) -> None:
    source = options.path("programs")
    out = options.own_output(is_file=True)
    model = options.model()
    device = known_device(options.text("device"), model)
    if not source.exists():
        raise DatasetError(f"there is no file {source}")
    try:
        table = pd.read_parquet(source)
    except pa.ArrowException as error:
        raise DatasetError(f"{source} is not a Parquet file: {error}") from None
    with progress_bars() as progress:
        predicted = predict_table(load_model(model, device.kind), table, device, progress)
    with replacing(out) as temporary:
        predicted.to_parquet(temporary)
    print(f"Wrote {len(predicted):,} predictions for {device.name} to {out}")
