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
from costmodel.models.registry import adapted_folder, load_model
from costmodel.models.transfer import require_neural
from costmodel.search.runners import LiveRunner, open_runner
from costmodel.transfer.adaptation import AdaptationData, ModelScore, measure_for
from costmodel.transfer.device_features import probed_features


def run(options: Options) -> None:
    name = options.text("device")
    seconds = options.number("seconds", 1, 1e6)
    seed = options.whole("seed")
    if not LOCAL_NAME.fullmatch(name):
        raise DeviceError(f"adapt measures on this host, so device is auto, cpu or cuda, not {name!r}; see transfer")
    with progress_bars() as progress:
        progress("Probing the device", 0, 1)
        device, features = probed_features(name)
        progress("Probing the device", 1, 1)
        model = require_neural(load_model(options.model(), device.kind))
        transfer, source = chosen_transfer(options, model)
        folder = adapted_folder(device)
        records = options.path("out") if options.given("out") else folder / "records"
        with open_runner(name) as runner, adding_to(records) as fresh:
            assert isinstance(runner, LiveRunner)
            data = measure_for(model, runner, seconds, fresh, seed, progress)
        adapted = transfer.apply(model, data.train, source, Run(seed, progress))
    show_table(pd.DataFrame([features]), device.name)

    with locked(folder / ".lock"):
        rivals = {"as given": model, "used so far": None, "adapted": adapted}
        scores = {label: ModelScore.of(rival, data.held_out) for label, rival in rivals.items()}
        better = scores["adapted"].beats(scores["used so far"])
        if better:
            (folder / DESCRIPTION_FILE).unlink(missing_ok=True)  # a kill must not leave it beside other weights
            adapted.save(folder)
    _show_scores(scores, data)
    if better:
        print(f"The adapted model is better, and tuning on {device.name} now uses it: {folder}")
    else:
        print("The adapted model is no better, and is not kept")
    print(f"The records are in {records}")


def _show_scores(scores: dict[str, ModelScore], data: AdaptationData) -> None:
    rows = [(label, score.picks, f"{score.latency_error:.1%}") for label, score in scores.items()]
    if scores["as given"] == scores["used so far"]:
        del rows[0]
    trained_on = sum(len(group.schedules) for group in data.train)
    judged_on = sum(len(group.schedules) for group in data.held_out)
    show_table(
        pd.DataFrame(rows, columns=["model", "first three picks over the best measured", "latency error"]),
        f"On {len(data.held_out)} tasks kept aside ({judged_on} programs), after learning from {trained_on} programs",
    )
