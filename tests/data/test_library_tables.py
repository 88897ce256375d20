"""NeuSight's and aiconfigurator's tables, as records of library kernels."""

import io
import json

import pandas as pd
import pytest

import costmodel
from collectors.device import Device
from costmodel.data.groups import load_groups
from costmodel.data.logs.importer import import_logs
from costmodel.data.validation import validate
from costmodel.kernels.library import Attention, Gemm, library_kernel
from tests.data.samples import tar, write_files
from tests.support import row, store

NEUSIGHT = """OPName,Latency,Device,Torch Version,Kernel Name,B,M,N,K
linear,0.25,Tesla T4,p2.1.0,"sgemm<1, 2>",2,8,32,64
bmm,1.5,NVIDIA A100 80GB PCIe,p2.1.0,sgemm,4,8,32,64
"""
RUN = {"framework": "TRTLLM", "version": "1.2", "device": "NVIDIA L40S", "latency": 0.125}
GEMM = {**RUN, "op_name": "gemm", "gemm_dtype": "bfloat16", "m": 3, "n": 64, "k": 128}
ATTENTION = {
    **RUN,
    "batch_size": 2,
    "num_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "attn_dtype": "bfloat16",
    "kv_cache_dtype": "fp8",
}


def parquet(*records):
    content = io.BytesIO()
    pd.DataFrame(records).to_parquet(content)
    return content.getvalue()


@pytest.fixture
def imported(tmp_path):
    def imported(content, name="table.csv"):
        report = import_logs(write_files(tmp_path / "logs", {name: content}) / name, tmp_path / "out")
        if not report.statuses:
            return report, None
        assert validate(tmp_path / "out").faults == []
        return report, costmodel.read(tmp_path / "out").sort_values("latency_us", kind="stable")

    return imported


def kernels_of(records):
    return [library_kernel(row.task, row.dtype, **json.loads(row.schedule)) for row in records.itertuples()]


@pytest.mark.parametrize(
    "content",
    [
        NEUSIGHT,
        "Operators\n\n" + NEUSIGHT.upper().replace("\n", "\r\n\r\n"),
        NEUSIGHT.replace(",", ";").replace("0.25", "0,25"),
        NEUSIGHT.replace(",", "\t").encode("utf-16"),
    ],
)
def test_neusights_n_is_the_reduced_axis(imported, content):
    _, records = imported(content)
    assert kernels_of(records) == [
        Gemm(dtype="float32", m=16, n=64, k=32, bias=True),
        Gemm(dtype="float32", batch=4, m=8, n=64, k=32, layout="nn"),
    ]
    assert list(records["latency_us"]) == [250, 1500]
    assert set(zip(records["family"], records["timing"], records["compiler"], strict=True)) == {
        ("library", "events", "pytorch 2.1.0")
    }
    assert [Device.from_json(spec).memory_gb_s for spec in records["device_spec"]] == [320, 1935]


def test_neusights_other_operators(imported):
    _, records = imported("OPName,Latency,Device,B,H\nadd,1,T4,4,8\naddu,2,T4,4,8\nln,3,T4,4,8\n")
    assert list(records["task"]) == ["add-4x8", "add-4x8", "layernorm-4x8"]
    assert [kernel.inputs for kernel in kernels_of(records)[:2]] == [2, 1]


def test_a_bad_row_costs_only_itself(imported):
    report, records = imported(NEUSIGHT + "linear,1,T4,p2,x,1,0,2,3\nlinear,1,T4\nfft,1,T4,p2,x,1,1,1,1\n")
    assert len(records) == 2
    assert "has malformed rows: 4, 5" in str(report)
    assert "NeuSight's operator 'fft'" in str(report)


def test_aiconfigurators_dtypes_are_kept_apart(imported):
    table = parquet(GEMM, {**GEMM, "gemm_dtype": "fp8", "latency": 0.25})
    _, records = imported(tar(table, "l40s/gemm_perf.parquet"), "tables.tar")
    assert kernels_of(records) == [Gemm(dtype=dtype, m=3, n=64, k=128) for dtype in ("bfloat16", "float8")]
    assert list(records["repeat"]) == [0, 0]
    assert list(records.iloc[0][["latency_us", "timing", "cache", "compiler"]]) == [125, "graph", "cold", "trtllm 1.2"]


def test_two_libraries_timings_of_one_kernel_are_both_kept(imported):
    imported(parquet(GEMM), "first_perf.parquet")
    _, records = imported(parquet({**GEMM, "framework": "SGLang", "latency": 0.25}), "second_perf.parquet")
    assert list(records["compiler"]) == ["trtllm 1.2", "sglang 1.2"]


def test_decoding_has_one_query_and_counts_its_cache(imported):
    prefill = {**ATTENTION, "op_name": "context_attention", "isl": 16, "step": 0}
    decoding = {**ATTENTION, "op_name": "generation_attention", "isl": 1, "step": 63, "latency": 1.0}
    _, records = imported(parquet(prefill, decoding), "attention.parquet")
    shared = {"dtype": "bfloat16", "batch": 2, "heads": 8, "key_heads": 2, "depth": 64, "float8_cache": True}
    shared["updates_cache"] = True
    assert kernels_of(records) == [
        Attention(queries=16, keys=16, causal=True, **shared),
        Attention(queries=1, keys=64, **shared),
    ]


def test_a_cut_parquet_table_is_named(imported):
    report, records = imported(parquet(GEMM)[:-20], "gemm_perf.parquet")
    assert records is None
    assert "is damaged Parquet" in str(report)


def test_a_librarys_kernel_is_neither_trained_on_nor_replayed_as_one_of_our_programs(tmp_path):
    library = {"family": "library", "family_version": 0, "schedule": "{}"}
    users = library | {"task": "library-n1", "sizes": '{"n": 1}'}
    store(tmp_path, [row(0), row(latency_us=1.0) | library, row(latency_us=2.0) | users])
    labels = {group.task.name: group.latency_us.tolist() for group in load_groups(tmp_path)}
    assert labels == {"linear-64x64x64": [10], "library-n1": [2]}
    assert costmodel.tune("linear-64x64x64", device="h100", dataset=tmp_path, model="analytic").latency_us == 10
