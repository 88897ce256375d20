"""`costmodel adapt`"""

import tempfile
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import pandas as pd

from collectors.cache import write_or_divert
from collectors.errors import DeviceError
from collectors.files import locked
from collectors.targets import LOCAL_NAME
from costmodel.cli.display import progress_bars, show_table
from costmodel.cli.options import Options
from costmodel.cli.transfer import chosen_transfer
from costmodel.models.interface import CostModel, Run
from costmodel.models.registry import adapted_folder, load_model
from costmodel.models.storage import DESCRIPTION_FILE
from costmodel.models.transfer import require_neural
from costmodel.search.runners import LiveRunner, open_runner
from costmodel.transfer.adaptation import AdaptationData, ModelScore, measure_for
from costmodel.transfer.device_features import probed_features
from costmodel.transfer.recording import recording_to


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
        out = options.path("out") if options.given("out") else folder / "records"
        with open_runner(name) as runner, recording_to(out) as records:
            assert isinstance(runner, LiveRunner)
            data = measure_for(model, runner, seconds, records.staging, seed, progress)
        adapted = transfer.apply(model, data.train, source, Run(seed, progress))
    show_table(pd.DataFrame([features]), device.name)

    with ExitStack() as stack:
        with suppress(OSError):  # in a folder that cannot be written, no other run can replace the model either
            stack.enter_context(locked(folder / ".lock"))
        rivals = {"as given": model, "used so far": None, "adapted": adapted}
        scores = {label: ModelScore.of(rival, data.held_out) for label, rival in rivals.items()}
        better = scores["adapted"].beats(scores["used so far"])
        saved_in = write_or_divert(folder, partial(_replace_model, adapted)) if better else None
    _show_scores(scores, data)
    if saved_in is None:
        print("The adapted model is no better, and is not kept")
    elif saved_in == folder:
        print(f"The adapted model is better, and tuning on {device.name} now uses it: {folder}")
    else:
        print(f"The adapted model is better, but tuning uses it only if you give it model={saved_in}")
    print(f"The records are in {records.folder}")


def _replace_model(model: CostModel, folder: Path) -> None:
    """The earlier model stays until the new one is whole on the same disk."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as staging:
        model.save(staging)
        (folder / DESCRIPTION_FILE).unlink(missing_ok=True)  # a kill must not leave it beside other weights
        for path in sorted(Path(staging).iterdir(), key=lambda path: path.name == DESCRIPTION_FILE):
            path.replace(folder / path.name)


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
