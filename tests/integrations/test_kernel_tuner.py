import itertools
import json

import numpy as np
import pytest

kernel_tuner = pytest.importorskip("kernel_tuner")
from costmodel.integrations.kernel_tuner import Strategy  # noqa: E402

PARAMETERS = {"block_size_x": list(range(16, 257, 16)), "tile": [1, 2, 3, 4, 6, 8], "mode": ["a", "b", "c"]}


@pytest.fixture
def tune(tmp_path):
    def entry(block, tile, mode):
        time = 1 + abs(np.log2(block * tile / 256)) + abs(tile - 4) / 8 + (mode != "b") / 2  # made up
        outcome = {"time": "RuntimeFailedConfig"} if block > 224 else {"time": time, "speed": 1 / time}
        return {"block_size_x": block, "tile": tile, "mode": mode, **outcome}

    entries = {",".join(map(str, config)): entry(*config) for config in itertools.product(*PARAMETERS.values())}
    header = {"device_name": "made up", "kernel_name": "k", "problem_size": [64], "objective": "time"}
    header |= {"tune_params_keys": list(PARAMETERS), "tune_params": PARAMETERS}

    def tune(strategy, options, **others):
        (tmp_path / "cache.json").write_text(json.dumps({**header, "cache": entries}))
        others |= {"cache": tmp_path / "cache.json", "simulation_mode": True, "quiet": True, "lang": "CUDA"}
        return kernel_tuner.tune_kernel(
            "k", "", 64, [], PARAMETERS, strategy=strategy, strategy_options=options, **others
        )

    return tune


@pytest.mark.parametrize("objective", [{}, {"objective": "speed", "objective_higher_is_better": True}])
def test_it_finds_the_optimum_in_a_sixth_of_the_space(tune, objective):
    for seed in range(3):
        results, environment = tune(Strategy(seed), {"max_fevals": 48}, **objective)
        assert len({(r["block_size_x"], r["tile"], r["mode"]) for r in results}) == len(results) == 48
        assert environment["best_config"]["time"] == 1


def test_it_keeps_to_restrictions_and_starts_where_it_is_told(tune):
    results, _ = tune(Strategy(), {"x0": [240, 1, "c"]}, restrictions=["tile == 1", "block_size_x > 200"])
    assert len(results) == 12 and [results[0][name] for name in PARAMETERS] == [240, 1, "c"]
    with pytest.raises(ValueError, match="Unrecognized option popsize"):
        tune(Strategy(), {"popsize": 3})
