"""`costmodel predict`"""

import pandas as pd
import pyarrow as pa

from collectors.device import Device
from collectors.errors import DatasetError, DeviceError
from collectors.files import replacing
from collectors.targets import LOCAL_NAME, find_targets
from costmodel.cli.display import progress_bars
from costmodel.cli.options import Options
from costmodel.models.experiments import predict_table
from costmodel.models.registry import DEFAULT_MODEL, SHIPPED_FOR, ModelLike, load_model, provenance_of


def run(options: Options) -> None:
    source, out, name = options.path("programs"), options.own_output(is_file=True), options.model()
    device = _device(options.text("device").lower(), name)
    if not source.exists():
        raise DatasetError(f"there is no file {source}")
    try:
        table = pd.read_parquet(source)
    except pa.ArrowException as error:
        raise DatasetError(f"{source} is not a Parquet file: {error}") from None
    with progress_bars() as progress:
        predicted = predict_table(load_model(name, device.kind), table, device, progress)
    with replacing(out) as temporary:
        predicted.to_parquet(temporary)
    print(f"Wrote {len(predicted):,} predictions for {device.name} to {out}")


def _device(name: str, model: ModelLike) -> Device:
    """This host's, or one that the model or the shipped ones were trained on."""
    if LOCAL_NAME.fullmatch(name):
        return find_targets(name)[0].device
    known = {
        n: spec
        for m in (DEFAULT_MODEL, model)
        for kind in SHIPPED_FOR
        for n, spec in provenance_of(m, kind).devices.items()
    }
    if name not in known:
        raise DeviceError(f"unknown device {name!r}; use auto, cpu or cuda for this host, or one of {', '.join(known)}")
    return Device.from_json(known[name])
