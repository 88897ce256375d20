"""The generated part of the `window` family."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from costmodel.kernels.codegen.body import Body
from costmodel.kernels.codegen.dialects import C_DIALECT
from costmodel.kernels.codegen.frame import Frame, GeneratedCode, generate
from costmodel.kernels.codegen.sweeps import TILE_SIGNATURE, vector_loop
from costmodel.kernels.lowering.sliding import Sliding
from costmodel.kernels.lowering.stage import Stage
from costmodel.tasks.affine import dense_strides, volume


@lru_cache(maxsize=256)
def sliding_code(stage: Stage, fixed: bool) -> GeneratedCode:
    """The function `tile` of nest.c, which keeps MR neighbouring outputs in registers. A row must have that many.

    A tile has at most MAX_CHANNELS channels.
    """
    assert stage.sliding
    window = stage.sliding
    return generate(stage, C_DIALECT, fixed, lambda frame: _tile_function(frame, window))


def _tile_function(frame: Frame, window: Sliding) -> str:
    body = Body(frame, window.channel)
    tensor = frame.tensor(window.pixel.tensor)
    body.add(f"enum {{ ROWS = {volume(window.outer_taps)}, TAPS = {window.tap.extent}, STEP = {window.step} }};")
    body.add("enum { SPAN = (MR - 1) * STEP + TAPS };")
    body.add(f"static __typeof__(*{tensor}) zeros[MAX_CHANNELS];")
    body.decode(window.outer, "outer")
    with body.block("for (offset next = top; next < bottom; next += MR)"):
        # The last block overlaps the one before it, and writes the same values there.
        body.add(f"const offset left = least(next, {frame.size(window.column.extent)} - MR);")
        body.add("__typeof__(*zeros)* pixels[ROWS][SPAN];")
        _find_pixels(body, window)
        vector_loop(body, "end", lambda: _write_block(body, window))
    return body.function(TILE_SIGNATURE)


def _find_pixels(body: Body, window: Sliding) -> None:
    """The address of each pixel that a block reads, or of zeros for padding, so that its channels need no tests."""
    with _each_row_of_taps(body, window), body.block("UNROLL for (int at = 0; at < SPAN; at++)"):
        body.add(f"const offset {body.variable(window.position)} = left * STEP + at;")
        body.add(f"const offset {body.variable(window.channel)} = begin;")
        is_inside = " && ".join(map(body.holds, window.bounds)) or "1"
        body.add(f"pixels[row][at] = {is_inside} ? {body.address(window.pixel)} : zeros;")


def _write_block(body: Body, window: Sliding) -> None:
    """Each pixel is loaded once, and goes into every output whose window it is in."""
    body.add("vec sums[MR], weights[TAPS];")
    body.add("UNROLL for (int j = 0; j < MR; j++) sums[j] = splat(0);")
    with _each_row_of_taps(body, window):
        with body.block("UNROLL for (int tap = 0; tap < TAPS; tap++)"):
            body.add(f"const offset {body.variable(window.tap)} = tap;")
            body.add(f"EACH weights[tap] = {body.value(window.weight)};")
        with body.block("UNROLL for (int at = 0; at < SPAN; at++)"):
            address = f"pixels[row][at] + ({body.variable(window.channel)} - begin)"
            body.add(f"const vec pixel = load({address}, PART(mask, 0));")
            with body.block("UNROLL for (int j = 0; j < MR; j++)"):
                body.add("if (inside(at - j * STEP, TAPS)) sums[j] += pixel * weights[at - j * STEP];")
    with body.block("UNROLL for (int j = 0; j < MR; j++)"):
        body.add(f"const offset {body.variable(window.column)} = left + j;")
        body.known[window.total] = "sums[j]"
        body.store(window.place, window.value)


@contextmanager
def _each_row_of_taps(body: Body, window: Sliding) -> Iterator[None]:
    with body.block("for (int row = 0; row < ROWS; row++)"):
        strides = dense_strides([index.extent for index in window.outer_taps])
        for index, stride in zip(window.outer_taps, strides, strict=True):
            within = f" % {index.extent}" if index != window.outer_taps[0] else ""
            body.add(f"const offset {body.variable(index)} = row / {stride}{within};")
        yield
