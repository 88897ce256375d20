import pytest

from costmodel import TaskError, task
from costmodel.tasks.tables import read_task_list
from tests.support import ROOT

EXPECTED = [("linear-1x2x3", "net"), ("linear-1024x5x6", None)]


def listed(tmp_path, content):
    path = tmp_path / "tasks.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(row.name, row.network) for row in read_task_list(path)]


@pytest.mark.parametrize(
    "content",
    [
        "task,network\nlinear-1x2x3,net\nlinear-1024x5x6,\n",
        "\ufeffTask;Network\r\nlinear-1x2x3;NET\r\n;\r\nlinear-1024x5x6\r\n",
        "sep=;\nnetwork;task;note\nnet;linear-1x2x3;a, b\n;linear-1024x5x6;\n",
        'Tasks\nMade for the H100, in May\n\n,"task name", network ,\n,linear-1x2x3 ,net,\n,linear-1024x5x6,,',
        "task\tnetwork\rlinear-1x2x3\tnet\r# a comment\rtask\tnetwork\rlinear-1024x5x6\t\r",
        "name;M;N;K;network\nfc1;1,0;2;3;net\nfc2;1.024;5;6;\n",
        'm,n,k,network\n1.0,2,3,net\n"1,024",5,6,\n',
        "task,network,note\nlinear-1x2x3,net,caf\xe9\nlinear-1024x5x6,,\n".encode("cp1252"),
    ],
)
def test_a_saved_file_reads_like_a_clean_one(tmp_path, content):
    assert listed(tmp_path, content) == EXPECTED


def test_names_alone_need_no_header(tmp_path):
    assert listed(tmp_path, "linear-1x2x3;\n\nlinear-4x5x6;\n") == [("linear-1x2x3", None), ("linear-4x5x6", None)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "lists no tasks"),
        ("task\n", "lists no tasks"),
        ("linear-1x2x3,net\n", "has no header"),
        ("task,task\na,b\n", "two columns are called 'task'"),
        ("task,network\nlinear-1x2x3,a,b\n", "line 2 has 3 cells"),
        ("task,network\n,net\n", "line 2 names no task"),
        ("op,m,n,k\nconv2d,1,2,3\n", "line 2 names no task"),
        ("m;n;k\n1;2;3\n1.000;2;3\n", "line 3, column m: 1.000 could be 1 or 1000"),
        ("m,n,k\n1,5.03E+04,3\n", "may have been rounded"),
        ("name,m,n,k\na,1,2,3\nTotal,1,2,3\n", "line 3 looks like a 'Total' row"),
        ("m,n,k\n1,2,3\n#REF!,2,3\n", "'#REF!' is not a whole number"),
        ("m,n,k\n1,2.5,3\n", "column n: '2.5' is not a whole number"),
        ("task\nlinear-1x2x3\n".encode("utf-16"), "not UTF-8"),
        ("task,network\nlinear-1x2x3,r\xe9seau\n".encode("cp1252"), "not UTF-8"),
        pytest.param("task\n" * 2_000_000, "larger than", id="huge"),
    ],
)
def test_an_unclear_file_is_refused_with_the_cause(tmp_path, content, cause):
    with pytest.raises(TaskError, match=cause):
        listed(tmp_path, content)


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_lists_for_collecting_cover_every_operator_and_no_benchmark_task(kind):
    collected, benchmarked = (
        {task(row.name.removesuffix("-frozen")).name for row in read_task_list(ROOT / path)}
        for path in (f"datasets/{kind}-tasks.csv", "benchmarks/tasks.csv")
    )
    assert len({name.split("-")[0] for name in collected}) == 12
    assert len(benchmarked) == 88 and not collected & benchmarked
