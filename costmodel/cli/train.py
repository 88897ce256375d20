"""`costmodel train`"""

import json
from dataclasses import asdict

from collectors.errors import UserError
from collectors.files import write_text
from costmodel.cli.display import progress_bars
from costmodel.cli.options import Options
from costmodel.models.experiments import train
from costmodel.models.registry import model_class


def run(options: Options) -> None:
    settings, out = dict(options.raw("model")), options.own_output()
    dataset, kind = options.dataset(), settings.pop("kind")
    try:
        model = model_class(kind)(**settings)
    except TypeError as error:
        raise UserError(f"the {kind} model does not take these settings: {error}") from None
    out.mkdir(parents=True, exist_ok=True)  # better to fail now than after training
    with progress_bars() as progress:
        split = train(
            model,
            dataset,
            test=options.test(),
            validation_share=options.number("validation", 0, 1),
            cache=options.cache_filter(),
            max_rows=options.whole("max_rows", 1),
            seed=options.whole("seed"),
            progress=progress,
        )
    model.save(out)
    write_text(out / "split.json", json.dumps(asdict(split), indent=1) + "\n")
    print(f"Tasks: {len(split.train)} training, {len(split.validation)} validation, {len(split.test)} test.")
    print(f"{model.provenance.note} Saved the {kind} model in {out}")
