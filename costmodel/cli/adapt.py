"""`costmodel adapt`"""

import pandas as pd

from collectors.errors import DeviceError
from collectors.files import locked
from collectors.targets import LOCAL_NAME
from costmodel.cli.display import progress_bars, show_table
from costmodel.cli.options import Options
from costmodel.cli.transfer import chosen_transfer
from costmodel.data.merging import adding_to
from costmodel.models.interface import DESCRIPTION_FILE, Run
from costmodel.models.registry import adapted_folder, load_model, usual_model
from costmodel.models.transfer import require_neural
from costmodel.search.runners import LiveRunner, open_runner
from costmodel.transfer.adaptation import Verdict, measure_for
from costmodel.transfer.device_features import probed_features


def run(options: Options) -> None:
    name, seconds, seed = options.text("device"), options.number("seconds", 1, 1e6), options.whole("seed")
    if not LOCAL_NAME.fullmatch(name):
        raise DeviceError(f"adapt measures on this host, so device is auto, cpu or cuda, not {name!r}; see transfer")
    with progress_bars() as progress:
        progress("Probing the device", 0, 1)
        device, features = probed_features(name)
        progress("Probing the device", 1, 1)
        model = require_neural(load_model(options.model(), device.kind))
        (transfer, source), folder = chosen_transfer(options, model), adapted_folder(device)
        records = options.path("out") if options.given("out") else folder / "records"
        with open_runner(name) as runner, adding_to(records) as fresh:
            assert isinstance(runner, LiveRunner)
            measured = measure_for(model, runner, seconds, fresh, seed, progress)
        adapted = transfer.apply(model, measured.train, source, Run(seed, progress))
    show_table(pd.DataFrame([features]), device.name)
    with locked(folder / ".lock"):
        rivals = {"as given": model, "used so far": load_model(usual_model(device), device.kind), "adapted": adapted}
        verdicts = {label: Verdict.of(rival, measured.aside) for label, rival in rivals.items()}
        if better := verdicts["adapted"].beats(verdicts["used so far"]):
            (folder / DESCRIPTION_FILE).unlink(missing_ok=True)  # a kill must not leave it beside other weights
            adapted.save(folder)
    rows = [
        (label, v.picks, f"{v.latency_error:.1%}")
        for label, v in verdicts.items()
        if label != "as given" or model is not rivals["used so far"]
    ]
    counts = [sum(len(group.schedules) for group in groups) for groups in (measured.train, measured.aside)]
    show_table(
        pd.DataFrame(rows, columns=["model", "first three picks over the best measured", "latency error"]),
        f"On {len(measured.aside)} tasks kept aside ({counts[1]} programs), after learning from {counts[0]} programs",
    )
    outcome = (
        f"is better, and tuning on {device.name} now uses it: {folder}" if better else "is no better, and is not kept"
    )
    print(f"The adapted model {outcome}\nThe records are in {records}")
