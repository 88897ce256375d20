"""`tune` and `tune_network`: from tasks to checked kernels."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from collectors.collector import Settings
from collectors.measurement import CacheMode
from collectors.progress import Progress, silent
from costmodel.data.reading import Dataset
from costmodel.models.registry import ModelLike
from costmodel.search.budget import Budget
from costmodel.search.config import SearchConfig
from costmodel.search.result import TuneResult
from costmodel.search.runners import open_runner
from costmodel.search.tuner import Tuner
from costmodel.tasks.networks import network_tasks
from costmodel.tasks.operators import Task


def tune(
    task: Task | str,
    trials: int | None = None,
    *,
    seconds: float | None = None,
    model: ModelLike | None = None,
    draft: ModelLike | None = None,
    search: str = "guided",
    space: str = "whole",
    workspace_bytes: int | None = None,
    winograd: bool = True,
    device: str = "auto",
    seed: int = 0,
    cache: str = "cold",
    reuse: bool = True,
    specialize: bool = False,
    dataset: Dataset | None = None,
    progress: Progress = silent,
) -> TuneResult:
    """Measures programs of a task until the budget runs out, and returns the fastest that gives the right result.

    The winner is stored in the tuning database, where the torch.compile backend finds it.

    Args:
        task: A task, or its name.
        trials: How many programs to measure: 32, unless `seconds` is given. 0 takes the model's first pick, which is
            still checked.
        seconds: A budget in time, instead or as well.
        model: The cost model: a shipped model's name, a saved one's folder, or a `CostModel`. By default it is the
            first of the adapted, the shipped and the analytic model that has seen such programs.
        draft: A cheap model, whose best 256 schedules are all that `model` ranks.
        search: The strategy: guided, evolution, ranked, moses, finetune or random.
        space: whole, or constrained for the twentieth that the hardware's constraints leave.
        workspace_bytes: The most working memory that a kernel may need.
        winograd: Whether a CPU may use Winograd's method, in which a NaN or an infinity spoils a whole tile of outputs.
        device: auto is the first GPU, or else the CPU. Also cpu, cpu:THREADS, cuda:N and cuda:N/32sm. The name of a
            recorded device, such as h100, replays its records. With no trials, any GPU of the catalogue, or a YAML
            file that describes one, gives the predicted best schedule. So does a recorded device without such records.
        seed: Of the strategy's random choices.
        cache: cold empties L2 before each timing, and warm does not.
        reuse: Whether a stored search with the same settings may answer, or be continued.
        specialize: Whether to build the winner with its sizes as constants too, and take that if it measures faster.
        dataset: Where a recorded device's records are, if they are not shipped.
        progress: Called with a label, how much is done, and the total.

    Raises:
        TuningError: If no program that was tried works.

    Example:
        >>> result = costmodel.tune("linear-128x768x3072", trials=32)
        >>> y = result.kernel(x, w)
    """
    config = SearchConfig(
        model=model,
        draft=draft,
        search=search,
        space=space,
        workspace_bytes=workspace_bytes,
        winograd=winograd,
        seed=seed,
    )
    tuner = Tuner(Budget.of(trials, seconds), config, reuse, specialize)
    with open_runner(str(device), Settings(cache=CacheMode(cache)), dataset) as runner:
        return tuner.tune(task, runner, progress)


def tune_network(
    tasks: str | Iterable[Task | str] | Mapping[Any, float],
    trials: int | None = None,
    *,
    seconds: float | None = None,
    device: str = "auto",
    cache: str = "cold",
    reuse: bool = True,
    specialize: bool = False,
    dataset: Dataset | None = None,
    progress: Progress = silent,
    **method: Any,
) -> list[TuneResult]:
    """Shares one budget among tasks, by what each can gain, and returns a result for each distinct task.

    Args:
        tasks: A network's name, a list in which a task may recur, or a mapping from each task to how often it runs.
        trials: For all tasks together: 32 for each, unless `seconds` is given.
        seconds: For all tasks together. This and the other arguments are as in `tune`.
        **method: `tune`'s `model`, `draft`, `search`, `space`, `workspace_bytes`, `winograd` and `seed`.

    Example:
        >>> results = costmodel.tune_network({"linear-128x768x768": 48, "linear-128x3072x768": 12}, seconds=10)
    """
    counts = Counter(network_tasks(tasks) if isinstance(tasks, str) else tasks)
    tuner = Tuner(Budget.of(trials, seconds, len(counts)), SearchConfig(**method), reuse, specialize)
    with open_runner(str(device), Settings(cache=CacheMode(cache)), dataset) as runner:
        return tuner.tune_together(counts, runner, progress)
