"""The stand-in for CuPy refuses what a GPU would. Otherwise the tests that run on it would prove nothing."""

import numpy as np
import pytest


def test_work_waits_for_its_own_stream(cupy):
    array = cupy.zeros(4, np.uint8)
    assert not array.get().any()
    stream = cupy.cuda.Stream(non_blocking=True)
    array.data.memset_async(1, 4, stream)
    assert not array.get().any()
    stream.synchronize()
    assert array.get().all()


def test_streams_and_memory_belong_to_their_device(cupy):
    stream = cupy.cuda.Stream()
    array = cupy.empty(4, np.uint8)
    with cupy.cuda.Device(1):
        with pytest.raises(RuntimeError, match="a stream of GPU 0"):
            stream.use()
        array.data.memset_async(0, 4)
        with pytest.raises(RuntimeError, match="GPU 1 uses memory of GPU 0"):
            cupy.cuda.runtime.deviceSynchronize()


@pytest.mark.parametrize("forbidden", ["a wait", "an allocation", "the default stream"])
def test_a_forbidden_call_spoils_a_capture(cupy, forbidden):
    stream = cupy.cuda.Stream()
    array = cupy.empty(4, np.uint8)
    calls = {
        "a wait": stream.synchronize,
        "an allocation": lambda: cupy.empty(4, np.uint8),
        "the default stream": lambda: array.data.memset_async(0, 4),
    }
    stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
    with pytest.raises(RuntimeError, match="during a capture"):
        calls[forbidden]()
    with pytest.raises(RuntimeError, match="CAPTURE_INVALIDATED"):
        stream.end_capture()
