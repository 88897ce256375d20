"""`costmodel predict`"""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import costmodel
from costmodel.data.program_files import read_programs, write_programs
from costmodel.data.programs import programs_by_task
from costmodel.models.experiments import predict_table
from tests.command_line import run_command, succeed
from tests.support import A100, H100

KNOBS = ["bm", "bn", "bk", "stages", "warps_m", "warps_n", "consumers", "cluster", "tma_store", "splits"]
HEADER = "task,family,bm,bn,bk,stages,consumers,cluster,tma_store,splits"
ROW = "linear-8x2048x1536,wgmma,64,128,64,4,1,1,0,2"


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def programs():
    """Shuffled, and with 0 where a family has no such knob."""
    records = costmodel.read("h100", task=["linear-8x2048x1536", "conv2d-b4-14x14x512-o512-f3s1"])
    records = records.sample(300, random_state=0)
    return records[["task", "family", "latency_us"]].join(records[KNOBS].fillna(0))


def predict(text):
    Path("in.csv").write_bytes(text.encode(errors="surrogateescape"))
    return predict_table(costmodel.load_model("analytic"), read_programs(Path("in.csv")), H100)


@pytest.mark.parametrize(
    "resave",
    [
        lambda t: t,
        lambda t: t.rename(columns={"bm": "BM ", "task": "Task"}),
        lambda t: t.astype({"bn": float, "bk": str, "task": "category"}),
    ],
)
def test_predictions_keep_the_rows_and_their_order(programs, resave):
    resave(programs).to_parquet("in.parquet")
    succeed("predict", "programs=in.parquet", "device=H100", "model=trees", "out=sub/out.parquet")
    predicted = pd.read_parquet("sub/out.parquet")
    pd.testing.assert_frame_equal(predicted.iloc[:, :-3], pd.read_parquet("in.parquet"))
    assert np.abs(predicted["predicted_us"] / predicted["latency_us"] - 1).mean() < 0.1
    assert predicted.eval("predicted_low_us < latency_us < predicted_high_us").mean() > 0.85


def test_records_go_through_csv_and_back(programs):
    records = costmodel.read("h100", task="linear-8x2048x1536")[:20]
    records.to_parquet("in.parquet")
    for source, out in (("in.parquet", "a.CSV"), ("a.CSV", "b.tsv"), ("b.tsv", "c.parquet")):
        succeed("predict", f"programs={source}", "device=h100", "model=analytic", f"out={out}")
    expected = predict_table(costmodel.load_model("analytic"), records, H100)
    for table in (pd.read_csv("a.CSV"), pd.read_csv("b.tsv", sep="\t"), pd.read_parquet("c.parquet")):
        assert list(table.columns) == list(expected.columns)
        for column in ("latency_us", "predicted_us"):
            np.testing.assert_allclose(table[column].astype(float), expected[column], rtol=1e-6)


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff{HEADER}\r\n{ROW}\r\n",
        f"My kernels, for May\n\n{HEADER}\n,,,\n{ROW}\n\n",
        f"{HEADER.upper()},,\n{ROW.upper()},,".replace(",", " ; "),
        f"{HEADER.replace('_', ' ')}\n{ROW.replace(',128', ',128.0').replace(',0,', ',FALSE,')}".replace(",", "\t"),
    ],
)
def test_csv_as_people_save_it_reads_like_a_clean_file(text):
    assert predict(text)["predicted_us"].tolist() == predict(f"{HEADER}\n{ROW}")["predicted_us"].tolist()


def test_other_columns_stay_as_typed_and_are_no_formulas():
    write_programs(predict(f"{HEADER},tag,change,note\n{ROW},1.10,-5,=1+1"), Path("out.csv"))
    assert Path("out.csv").read_text().splitlines()[1].startswith(f"{ROW},1.10,-5,'=1+1,")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{HEADER}\n{ROW}\n\n{ROW.replace(',64,128', ',100,128')}", "line 4: bm is 100, but .* takes 64, 128, 256"),
        (f"{HEADER}\n{ROW.replace(',128,64,4', ',256,128,8')}", "these knobs together; with bn=16 one has"),
        (f"{HEADER}\n{ROW.replace('1536', '1537')}", "wgmma family cannot run linear-8x2048x1537"),
        (f"{HEADER}\n{ROW.replace(',4,', ',four,')}", "line 2: stages: 'four' is not a whole number"),
        (f"{HEADER}\n{ROW.replace('wgmma', '')}", "line 2: it has no family"),
        (f"{HEADER},schedule\n{ROW},[1]", "line 2: schedule is .* must be JSON"),
        (f"{HEADER}\n{ROW},7", "line 2 has 11 cells"),
        (f"{HEADER},bm\n{ROW},64", "two columns are called 'bm'"),
        (f"{HEADER},note\n{ROW},caf\udce9", "CSV UTF-8"),
        (ROW, "header that has the columns 'task' and 'family'"),
    ],
)
def test_a_bad_csv_file_is_named(text, cause):
    with pytest.raises(costmodel.DatasetError, match=cause):
        predict(text)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.drop(columns="family"), "need a column 'family'"),
        (lambda t: t.drop(columns="splits"), "row 0: a wgmma program needs a value for splits"),
        (lambda t: t.assign(bm=0), "row 0: bm is 0"),
        (lambda t: t.assign(family="outer"), "h100 has no kernel family 'outer'"),
        (lambda t: t.assign(task="softmax"), "'softmax' is not a task name"),
    ],
)
def test_a_bad_table_of_programs_is_named(programs, change, cause):
    with pytest.raises(costmodel.DatasetError, match=cause):
        programs_by_task(change(programs[programs["family"] == "wgmma"]), H100)


def test_programs_of_another_device_are_predicted_with_a_warning(programs):
    with pytest.warns(UserWarning, match="only on other devices.*wgmma family cannot run"):
        predicted = predict_table(costmodel.load_model("analytic"), programs[programs["family"] == "wgmma"], A100)
    assert (predicted["predicted_us"] > 0).all()


@pytest.mark.parametrize(("out", "cause"), [("out.xlsx", "end it in .parquet"), ("in.csv", "another file")])
def test_a_file_is_not_written_under_a_false_name_or_over_its_source(out, cause):
    Path("in.csv").write_text(f"{HEADER}\n{ROW}")
    status, printed = run_command("predict", "programs=in.csv", "device=h100", "model=analytic", f"out={out}")
    assert status == 2 and cause in printed
