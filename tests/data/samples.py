"""Small logs of our own making, in each tool's format. Their times are made up."""

import io
import json
import tarfile
import zipfile

CUDA = "cuda -keys=cuda,gpu -arch=sm_70"


def ansor(factor=4, costs=(1e-3, 3e-3), error=0, key=("matmul", 64, 32), version="v0.6"):
    steps = [["SP", 2, 0, 64, [factor, 2], 1], ["AN", 2, 0, 5], ["PR", 2, 0, "auto_unroll_max_step$16"]]
    return json.dumps({"i": [[json.dumps(key), CUDA], [[], steps]], "r": [costs, error, 1.5, 1700000000], "v": version})


def autotvm(costs=(2e-3,), error=0, **keywords):
    config = {"index": 7, "entity": [["tile", "sp", [-1, 4, 2]], ["unroll", "ot", 512]]}
    task = [CUDA, "dense.cuda", [["TENSOR", [8, 16], "float32"]], keywords]
    return json.dumps({"input": task, "config": config, "result": [costs, error, 0.5, 1700000000.5], "version": 0.2})


def meta_schedule(workload=0, costs=(1e-6, 2e-6, 6e-6), size=16):
    trace = [[["SamplePerfectTile", ["l0"], [2, 64], ["v1", "v2"]]], [[0, [8, 2]]]]
    target = {"kind": "cuda", "keys": ["cuda", "gpu"], "arch": "sm_80"}
    return json.dumps([workload, [trace, costs, target, [["TENSOR", "float32", [size, 4]]]]])


def triton_choice(bm=128, bn=64, bk=32, stages=3, warps=4):
    return f"type=triton_BLOCK-M={bm}_BLOCK-K={bk}_BLOCK-N={bn}_numstages={stages}_numwarps={warps}"


def autoheuristic(timings=(("extern_mm", 0.5),), m=512, stride=1024, dtype="float16", capability=(8, 0)):
    metadata = {
        "device_capa": capability,
        "name": "mm",
        "numerical_features": ["m", "k", "n", "mat1_stride_0"],
        "categorical_features": ["mat1_dtype", "mat1_iscontig"],
    }
    rows = [f"{m},1024,2048,torch.{dtype},{stride},True,{choice},{time_ms}" for choice, time_ms in timings]
    return "\n".join([json.dumps(metadata), "m,k,n,mat1_dtype,mat1_stride_0,mat1_iscontig,choice,feedback", *rows])


def cache(*entries, **header):
    header = {"device_name": "Some GPU", "kernel_name": "add", "problem_size": 99, "tune_params_keys": ["b"], **header}
    return json.dumps({**header, "cache": {str(b): {"b": b, **entry} for b, entry in enumerate(entries)}}, indent=1)


def t4(unit="", value=2.0, name="time", **metadata):
    def result(block, invalidity, value):
        measurements = [{"name": "counter", "value": 7, "unit": ""}, {"name": name, "value": value, "unit": unit}]
        times = {"runtimes": [2.0], "compilation": 500}
        rest = {"timestamp": "2024-01-02 09:44:4 UTC", "objectives": [name], "measurements": measurements}
        return {"configuration": {"block": block}, "invalidity": invalidity, "times": times, **rest}

    return json.dumps({"results": [result(1, "correct", value), result(2, "compile", "Failed")], "metadata": metadata})


def tar(data, name="inner/a b, (c).log", others=(("LICENSE", b"words\n"),)):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for member, content in ((name, data), *others):
            info = tarfile.TarInfo(member)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return packed.getvalue()


def zipped(data, name="a.log", method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", method) as archive:
        archive.writestr(name, data)
    return packed.getvalue()


def workloads(*hashes):
    return "".join(json.dumps([str(number), "bW9kdWxl"]) + "\n" for number in hashes)


def write_files(folder, files):
    """Each file's content is bytes, text, or a list of lines."""
    for name, content in files.items():
        if isinstance(content, list):
            content = "\n".join(content) + "\n"
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder
