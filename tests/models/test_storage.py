"""A saved model is read as it was written, or refused."""

import json
import shutil

import pytest

import costmodel
from costmodel.models.registry import load_model
from costmodel.shipped import shipped
from tests.support import ROOT

SECTOR_BYTES = 512


def weights_in(folder):
    (path,) = folder.glob("[wt]*")
    return path


def zero(path, start, count):
    contents = bytearray(path.read_bytes())
    contents[start : start + count] = bytes(count)
    path.write_bytes(contents)


@pytest.mark.parametrize("kind", ["trees", "mlp"])
@pytest.mark.parametrize("damage", ["cut short", "half zeroed", "one bit"])
def test_damaged_weights_are_refused_even_after_they_were_read_whole(kind, damage, tmp_path):
    load_model(ROOT / "tests/released/models" / kind).save(tmp_path)
    assert load_model(tmp_path) is load_model(tmp_path)
    whole = weights_in(tmp_path).read_bytes()
    half = len(whole) // 2
    damaged = {
        "cut short": whole[:-50],
        "half zeroed": whole[:half].ljust(len(whole), b"\0"),
        "one bit": whole[:half] + bytes([whole[half] ^ 1]) + whole[half + 1 :],
    }
    weights_in(tmp_path).unlink()
    (tmp_path / {"trees": "trees.json", "mlp": "weights.safetensors"}[kind]).write_bytes(damaged[damage])
    with pytest.raises(costmodel.ModelError, match="cannot read the model"):
        load_model(tmp_path)


def without_checksum(source, folder):
    """A copy of a model, as the first release stored it."""
    shutil.copytree(source, folder)
    description = json.loads((folder / "model.json").read_text())
    description["state"].pop("sha256", None)
    (folder / "model.json").write_text(json.dumps(description))
    return weights_in(folder)


@pytest.mark.parametrize("kind", ["mlp", "transformer", "gnn"])
def test_a_zeroed_half_is_noticed_without_a_checksum(kind, tmp_path):
    weights = without_checksum(ROOT / "tests/released/models" / kind, tmp_path / "old")
    size = weights.stat().st_size
    zero(weights, size // 2, size - size // 2)
    with pytest.raises(costmodel.ModelError, match="is damaged"):
        load_model(tmp_path / "old")


def test_a_zeroed_sector_is_noticed_without_a_checksum(tmp_path):
    weights = without_checksum(shipped("datasets") / "models/gpu/mlp", tmp_path / "old")
    zero(weights, 40 * SECTOR_BYTES, SECTOR_BYTES)
    with pytest.raises(costmodel.ModelError, match="is damaged"):
        load_model(tmp_path / "old")


def test_a_model_of_a_later_format_is_refused(tmp_path):
    (tmp_path / "model.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(costmodel.ModelError, match="format 2"):
        load_model(tmp_path)


def test_a_model_file_cannot_name_anything_but_a_cost_model(tmp_path):
    load_model("analytic").save(tmp_path)
    path = tmp_path / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"kind": "os.system"}))
    with pytest.raises(costmodel.ModelError, match="not a subclass"):
        load_model(tmp_path)


def test_a_model_that_is_saved_over_another_does_not_inherit_its_split(tmp_path):
    model = load_model("trees")
    model.save(tmp_path)
    (tmp_path / "split.json").write_text('{"train": ["a"], "test": ["b"]}')
    model.save(tmp_path)
    assert not (tmp_path / "split.json").exists()
