import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import costmodel
from collectors import journal
from collectors.schema import SCHEMA, VERSION_KEY
from collectors.shards import list_shards, opened_for_writing
from costmodel.data import merging
from costmodel.data.card import MARKER, write_card
from costmodel.data.groups import load_groups, task_index
from costmodel.data.merging import merge
from costmodel.data.reading import locate
from costmodel.data.splits import split_tasks
from costmodel.data.summary import summarise
from costmodel.data.validation import validate
from tests.support import row, store

FAILED = {"status": "crashed", "latency_us": None}


@pytest.mark.parametrize(
    ("name", "rows", "tasks"),
    [("h100", 149_529, 88), ("h200", 134_202, 88), ("h200-32sm", 124_282, 80), ("cpu", 30_948, 286)],
)
def test_a_shipped_dataset_is_whole_and_matches_its_card(name, rows, tasks):
    (folder,) = locate(name)
    records = pd.read_parquet(folder, columns=["task", "latency_us"])
    assert (len(records), records["task"].nunique()) == (rows, tasks)
    assert validate(name).faults == []
    assert f"{rows:,} records" in (folder / "_CARD.md").read_text().partition(MARKER)[2]


def test_rows_come_back_as_stored_with_a_column_for_each_knob(tmp_path):
    rows = [row(0), row(-1, network="=1+1"), row(1, task="linear-8x8x8", **FAILED)]
    store(tmp_path, rows)
    records = costmodel.read(tmp_path)
    assert records["schedule"].tolist() == [given["schedule"] for given in rows]
    assert records["bm"].tolist() == [json.loads(given["schedule"])["bm"] for given in rows]
    assert records["cluster"].isna().tolist() == [True, False, True]
    assert costmodel.read(tmp_path, task="linear-8x8x8", columns=["status"])["status"].tolist() == ["crashed"]
    assert costmodel.read(tmp_path, task="linear-9x9x9").empty


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-9], lambda data: b"", lambda data: data[:40] + bytes(b ^ 1 for b in data[40:60]) + data[60:]],
)
def test_a_damaged_shard_is_named_and_the_rest_is_read(tmp_path, damage):
    store(tmp_path, [row(0)])
    shard = store(tmp_path, [row(1)])
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.warns(UserWarning, match=f"{shard.name} is damaged"):
        assert len(costmodel.read(tmp_path)) == 1
    assert shard.name in validate(tmp_path).faults[0]
    with pytest.raises(costmodel.DatasetError, match="nothing was changed"):
        merge([], tmp_path)
    assert len(list_shards(tmp_path)) == 2


def test_other_files_and_later_versions_are_refused(tmp_path):
    pd.DataFrame({"task": ["a"]}).to_parquet(tmp_path / "other.parquet")
    pq.write_table(SCHEMA.empty_table().replace_schema_metadata({VERSION_KEY: "2"}), tmp_path / "later.parquet")
    for name, cause in (
        ("other.parquet", "lacks the columns dtype"),
        ("later.parquet", "schema version 2"),
        ("none", "no dataset at"),
    ):
        with pytest.raises(costmodel.DatasetError, match=cause):
            costmodel.read(tmp_path / name)


def test_records_that_pandas_filtered_and_saved_are_a_dataset(tmp_path):
    store(tmp_path / "all", [row(0), row(1), row(2)])
    records = costmodel.read(tmp_path / "all")
    records[records["latency_us"] > 10].to_parquet(tmp_path / "some.parquet")
    assert load_groups(tmp_path / "some.parquet")[0].latency_us.tolist() == [11, 12]


@pytest.mark.parametrize(
    ("bad", "fault"),
    [
        (row(0), "1 rows repeat the program"),
        (row(1, status="fine", latency_us=None), "unknown status"),
        (row(1, status="crashed"), "failed, yet have a latency"),
        (row(1, latency_us=-1.0), "no positive, finite latency"),
        (row(1, runs_us=[1.0, 2.0]), "not the median"),
        (row(1, device=None), "have no device"),
    ],
)
def test_validation_names_each_kind_of_bad_row(tmp_path, bad, fault):
    store(tmp_path, [row(0)])
    store(tmp_path, [bad])
    (found,) = validate(tmp_path).faults
    assert fault in found


def test_validation_notices_a_job_that_ran_on_a_slowed_device(tmp_path):
    store(tmp_path, [row(index, probe_us=10.0 if index < 8 else 19.0) for index in range(11)])
    assert validate(tmp_path).notes[0].startswith("3 unflagged rows of h100")


def test_only_sound_current_timings_become_labels(tmp_path):
    unsound = [
        row(1, **FAILED),
        row(2, flags="busy"),
        row(3, family_version=0),
        *(row(4, latency_us=t) for t in (0.0, np.nan, np.inf)),
    ]
    store(
        tmp_path, [*unsound, *(row(0, repeat=repeat, latency_us=time) for repeat, time in enumerate((5.0, 50.0, 6.0)))]
    )
    with pytest.warns(UserWarning, match="1 rows are of another version"):
        (group,) = load_groups(tmp_path)
    assert group.latency_us.tolist() == [6]


def test_devices_dtypes_and_cache_modes_are_never_pooled(tmp_path):
    store(tmp_path, [row(0), row(0, device="t4"), row(0, dtype="float32"), row(0, cache="warm", latency_us=2.0)])
    with pytest.raises(costmodel.DatasetError, match="mixes cold and warm"):
        load_groups(tmp_path)
    assert [group.latency_us.tolist() for group in load_groups(tmp_path, cache="cold")] == [[10]] * 3
    assert [group.latency_us.tolist() for group in load_groups(tmp_path, cache="warm")] == [[2]]


def test_a_setting_bounds_the_rows_that_are_loaded():
    groups = load_groups("h100", max_rows=5000)
    assert len(groups) == 88 and sum(len(group.schedules) for group in groups) == pytest.approx(5000, rel=0.05)


def test_the_usual_split_keeps_the_test_networks_apart():
    index = task_index("hopper")
    split = split_tasks(index)
    recorded = index[index["rows"] > 0]
    assert set(recorded["network"][recorded["task"].isin(split.test)]) == {"qwen2.5-1.5b", "vit-large", "vgg-16"}
    assert (len(split.train), len(split.test), len({*split.train, *split.test})) == (63, 25, 88)


def test_a_test_task_is_not_trained_on_under_another_spelling():
    keys = ['["conv2d", 8, 1, "SAME"]', '["conv2d", 8, 1, 0]', '["conv2d", 8, 2, 0]', '["matmul", 8, 1]']
    index = pd.DataFrame({"task": [*keys, '["matmul", 8, 2]'], "network": None, "device": "a", "rows": 1})
    assert split_tasks(index, [keys[0], keys[3]]).test == (keys[0], keys[1], keys[3])


def test_a_layer_shared_with_a_test_network_is_not_trained_on():
    index = pd.DataFrame({"task": ["conv2d-b1-56x56x64-o64-f3s1", "linear-1x2x3"], "network": ["resnet-18", "other"]})
    index = index.assign(device="a", rows=1)
    assert split_tasks(index, ["resnet-50"]).train == ("linear-1x2x3",)
    with pytest.raises(costmodel.DatasetError, match="no network, task or device 'bert'"):
        split_tasks(index, ["bert"])


def test_merging_keeps_every_measurement_once(tmp_path):
    store(tmp_path / "a", [row(0), row(1), row(2, **FAILED), row(2, repeat=1, **FAILED)])
    store(tmp_path / "b", [row(0), row(1, latency_us=99.0), row(3)])
    for _ in range(2):
        assert merge([tmp_path / "a", tmp_path / "b"], tmp_path / "out") == 6
    merged = pd.read_parquet(tmp_path / "out")
    assert merged[merged["schedule"] == row(1)["schedule"]][["repeat", "latency_us"]].to_numpy().tolist() == [
        [0, 11],
        [1, 99],
    ]
    assert validate(tmp_path / "out").faults == []


def test_equal_repeats_of_one_source_all_survive_a_merge(tmp_path):
    store(tmp_path / "out", [row(0)])
    store(tmp_path / "failures", [row(0, **FAILED), row(0, repeat=1, **FAILED)])
    assert [merge(tmp_path / "failures", tmp_path / "out") for _ in range(2)] == [3, 3]


@pytest.mark.parametrize("dies_in", ["write_text", "finish_swap", None])
def test_compaction_loses_nothing_wherever_it_dies(tmp_path, monkeypatch, dies_in):
    for index in range(6):
        store(tmp_path, [row(index, task=f"linear-{64 + index % 3}x64x64")])
    monkeypatch.setattr(merging, "SHARD_ROWS", 4)
    if dies_in:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            step = getattr(journal, dies_in)
            patch.setattr(journal, dies_in, lambda *given: 1 / 0 if any(tmp_path.glob("_staged*")) else step(*given))
            merge([], tmp_path)
        assert (
            sorted(costmodel.read(tmp_path)["latency_us"])
            == sorted(pd.read_parquet(tmp_path)["latency_us"])
            == [*range(10, 16)]
        )
    merge([], tmp_path)
    assert sorted(pd.read_parquet(tmp_path)["latency_us"]) == [*range(10, 16)]
    assert len(list(tmp_path.glob("*.parquet"))) == 2


def test_a_merge_removes_what_a_killed_one_staged_and_nothing_else(tmp_path, monkeypatch):
    store(tmp_path, [row(0)])
    mine = ["_staged-notes.txt", ".draft.tmp", "_staged-rows-0123456789abcdef.parquet", f".{'0' * 32}.tmp"]
    for name in mine:
        (tmp_path / name).write_text("mine")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(journal, "_discard_staged", lambda folder: None)  # a kill leaves no time to tidy up
        merge([], tmp_path, progress=lambda *_: 1 / 0)
    assert len(list(tmp_path.glob("_staged-rows-*"))) == 2
    assert merge([], tmp_path) == 1
    assert {path.name for path in tmp_path.glob("[._]*")} == {*mine, ".locks"}


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        "{}",
        '{"old": 1, "new": []}',
        '{"old": ["notes.txt"], "new": ["SHARD"]}',
        '{"old": ["SHARD"], "new": []}',
        '{"old": ["SHARD"], "new": ["missing.parquet"]}',
    ],
)
def test_a_journal_that_is_not_sound_is_named_and_removes_nothing(tmp_path, text):
    shard = store(tmp_path, [row(0)])
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "_replacing.json").write_text(text.replace("SHARD", shard.name))
    for action in (costmodel.read, lambda folder: merge([], folder)):
        with pytest.raises(costmodel.DatasetError, match=r"_replacing\.json is damaged"):
            action(tmp_path)
    assert shard.exists() and (tmp_path / "notes.txt").exists()


def test_a_dataset_is_not_merged_into_a_folder_inside_itself(tmp_path):
    store(tmp_path, [row(0)])
    with pytest.raises(costmodel.DatasetError, match="is inside the dataset"):
        merge(tmp_path, tmp_path / "copy")
    assert merge(tmp_path, tmp_path / "_copy") == len(pd.read_parquet(tmp_path)) == 1


@pytest.mark.parametrize("name", ["", "a.log"])
def test_raw_logs_are_told_from_a_dataset(tmp_path, name):
    (tmp_path / "a.log").write_text("{}")
    with pytest.raises(costmodel.DatasetError, match="costmodel import source="):
        load_groups(tmp_path / name)


def test_a_folder_may_start_with_a_tilde(tmp_path, monkeypatch):
    store(tmp_path / "~results", [row(0)])
    monkeypatch.chdir(tmp_path)
    assert len(costmodel.read("~results")) == 1


@pytest.mark.parametrize("name", ["rows", "chain"])
def test_stored_records_of_a_users_kernel_named_like_a_family_are_trained_on(tmp_path, name):
    store(tmp_path, [row(0) | {"task": f"{name}-n8", "sizes": '{"n": 8}', "family": name, "family_version": 12345}])
    assert load_groups(tmp_path)[0].latency_us.tolist() == [10]


def test_compaction_refuses_to_race_a_job_or_drop_a_column(tmp_path):
    shard = store(tmp_path, [row(0)])
    with opened_for_writing(tmp_path), pytest.raises(costmodel.DatasetError, match="a job is writing"):
        merge([], tmp_path)
    pq.write_table(pq.read_table(shard).append_column("mine", pa.array([1])), shard)
    with pytest.raises(costmodel.DatasetError, match=r"columns of its own \(mine\)"):
        merge([], tmp_path)


def test_a_card_keeps_its_notes_and_escapes_names(tmp_path):
    store(tmp_path, [row(0, network="<b>|x"), row(1, **FAILED)])
    card = write_card(tmp_path, summarise(tmp_path))
    card.write_text("My notes.\n" + card.read_text())
    text = write_card(tmp_path, summarise(tmp_path)).read_text()
    assert text.startswith("My notes.") and text.count("## Devices") == 1
    assert r"| \<b\>\|x | float16 | 1 | 1 |" in text and "| crashed |  | 1 |" in text
    assert len(pd.read_parquet(tmp_path)) == 2
