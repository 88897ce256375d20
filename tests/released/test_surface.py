"""All that an earlier release offered is still offered. More may be added, as long as it is optional."""

import builtins
import json
import pkgutil
from pathlib import Path

import pytest
import yaml

import costmodel
from tests.command_line import succeed
from tests.released.surface import parameters

RELEASED = json.loads((Path(__file__).parent / "surface.json").read_text())


def test_every_name_is_still_public():
    assert set(costmodel.__all__) >= set(RELEASED["names"])
    assert all(callable(getattr(costmodel, name)) for name in costmodel.__all__)


@pytest.mark.parametrize("name", RELEASED["error_bases"])
def test_an_error_is_still_caught_by_its_built_in_bases(name):
    assert all(issubclass(getattr(costmodel, name), getattr(builtins, base)) for base in RELEASED["error_bases"][name])


@pytest.mark.parametrize("path", RELEASED["signatures"])
def test_a_signature_still_takes_the_released_calls(path):
    try:
        pkgutil.resolve_name(path.partition(":")[0] + ":")
    except ModuleNotFoundError as error:
        if error.name not in ("triton", "kernel_tuner", "tvm", "tvm_ffi"):
            raise
        pytest.skip(f"needs {error.name}")
    released = RELEASED["signatures"][path]
    current = parameters(path)
    by_name = {parameter["name"]: parameter for parameter in current}
    for position, parameter in enumerate(released):
        if parameter["kind"] == "POSITIONAL_OR_KEYWORD":
            assert current[position]["name"] == parameter["name"]
            assert current[position]["kind"] == parameter["kind"]
        if not parameter["kind"].startswith("VAR_"):
            now = by_name.pop(parameter["name"])
            assert now["optional"] or not parameter["optional"]
            if "default" in parameter:
                assert now["default"] == parameter["default"]
    assert all(added["optional"] for added in by_name.values())


def test_a_tuning_result_has_its_documented_attributes():
    result = costmodel.tune("linear-8x2048x1536", 2, device="h100", model="analytic")
    documented = "latency_us schedule source task device cache replayed reused uncounted has_source history"
    assert [name for name in documented.split() if not hasattr(result, name)] == []
    assert hasattr(costmodel.TuneResult, "kernel")
    assert all(hasattr(result.history[0], name) for name in ("schedule", "status", "latency_us"))
    assert result.schedule.family in ("mma", "wgmma")


def options_of(*arguments):
    return yaml.safe_load(succeed(*arguments, "--cfg", "job"))


def only_released(current, released):
    """The options without those that were added since, at any depth."""
    if not isinstance(released, dict):
        return current
    return {name: only_released(current[name], value) for name, value in released.items()}


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_has_its_options_and_their_defaults(command):
    released = RELEASED["commands"][command]
    current = options_of(command)
    assert only_released(current, released) == released


@pytest.mark.parametrize("kind", RELEASED["model_settings"])
def test_a_model_has_its_settings_and_their_defaults(kind):
    assert options_of("train", f"model={kind}")["model"].items() >= RELEASED["model_settings"][kind].items()
