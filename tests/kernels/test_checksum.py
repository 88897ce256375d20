from dataclasses import replace

import numpy as np
import pytest

from costmodel.backends.cpu.checksum import CHUNK_BYTES, Checksum


def checksum_of(array, device):
    return Checksum([(array.ctypes.data, array.nbytes)], device)


@pytest.mark.parametrize("size", [1, 7, 8, 203, CHUNK_BYTES + 5, 40 * CHUNK_BYTES])
def test_any_bit_inside_the_span_counts_and_none_outside(cpu, size):
    memory = np.zeros(size + 2, np.uint8)
    checksum = checksum_of(memory[1:-1], cpu.device)
    first = checksum()
    random = np.random.default_rng(0)
    for position in {0, 1, size, size + 1, *random.integers(size + 2, size=100)}:
        memory[position] = 1 << random.integers(8)
        assert (checksum() != first) == (1 <= position <= size)
        memory[position] = 0


@pytest.mark.parametrize("portable", [False, True])
def test_changes_that_keep_the_sum_count(cpu, portable):
    weight = np.random.default_rng(0).standard_normal((256, 512), np.float32)
    checksum = checksum_of(weight, replace(cpu.device, isas=("portable",)) if portable else cpu.device)
    seen = {checksum()}
    for changed in (lambda: -weight, lambda: weight[::-1], lambda: weight[:, ::-1], lambda: np.roll(weight, 8, 0)):
        weight[:] = changed()
        seen.add(checksum())
    weight[0, [0, 1]] = weight[0, [1, 0]]
    assert len(seen | {checksum()}) == 6
