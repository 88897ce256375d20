import pandas as pd
import pytest

from costmodel.data.identity import task_identity, twins
from costmodel.data.splits import split_tasks


def workload(label, size=16):
    return f'["{label}",["TENSOR","float32",[{size},4]]]'


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (workload("0a1b2c3d-0"), workload("workload-991"), True),
        (workload("0a1b2c3d-0"), workload("ffffffff-3"), True),
        (workload("0a1b2c3d-0"), workload("0a1b2c3d-1"), False),
        (workload("workload-991"), workload("workload-992"), False),
        (workload("0a1b2c3d-0"), workload("workload-991", 32), False),
        ("spmv_0", "spmv_0.5", True),
        ("spmv_0.1", "spmv_0.5", False),
        ("results", "gemm/results", True),
        ("conv/results", "gemm/results", False),
        ("linear-8x8x8", "linear-8x8x8 float16 warm", True),
        ("linear-8x8x8", "linear-8x8x16", False),
    ],
)
def test_twins_are_found_whichever_name_was_trained_on(first, second, expected):
    assert twins([first], [first, second]) == sorted({first, second} if expected else {first})
    assert twins([second], [first]) == ([first] if expected else [])


def test_a_workload_is_on_one_side_of_a_split_under_its_old_and_new_names():
    old, new, other = workload("0a1b2c3d-0"), workload("workload-991"), workload("workload-5", 32)
    index = pd.DataFrame({"task": [old, new, other], "network": None, "device": "a100", "rows": 1})
    assert split_tasks(index, [new]).train == (other,)
    assert task_identity(old) == task_identity(new) != task_identity(other)
