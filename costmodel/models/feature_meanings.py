"""A line of meaning for every plan feature."""

import re

from costmodel.models.errors import ModelError

LOG = "as log2"
LOG_1P = "as log2(1 + x)"

TASK_SIZES = {
    "m": "the rows of the task's heaviest product",
    "n": "the columns of the task's heaviest product",
    "k": "the length of the sums in the task's heaviest product",
    "filter": "the side of the convolution's filter, or 0",
    "stride": "the convolution's stride, or 0",
    "item_bytes": "the bytes of one value",
    "intensity": "the task's operations for each byte of its tensors",
}
DEVICE_FACTS = {
    "units": "the device's SMs or cores",
    "clock_mhz": "the device's clock in MHz",
    "near_bytes": "an SM's shared memory, or a core's L1 cache, in bytes",
    "l2_bytes": "the L2 cache in bytes",
    "memory_gb_s": "the memory's bandwidth in GB/s",
    "lanes": "the float32 lanes that multiply and add",
    "amd": "1 on an AMD GPU",
}
KNOBS = {
    "across": "the threads that lie along a row",
    "attached": "the depth at which a TVM stage is computed inside another",
    "axis": "the output's axis that vectors run along",
    "band": "the rows of tiles that are walked together",
    "batch_threads": "the threads that share out the batches",
    "bk": "the values of K in one step",
    "bm": "the rows of a block's tile",
    "bn": "the columns of a block's tile",
    "cached": "the TVM stages that are attached to the tiled one",
    "cluster": "the blocks that share their loads along M",
    "cluster_n": "the blocks that share their loads along N",
    "column_threads": "the threads that lie side by side",
    "consumers": "the warpgroups that multiply",
    "down": "the rows of threads in a block",
    "height": "the rows of a tile of outputs",
    "isa": "the instruction set",
    "items": "the vectors of a row that a thread holds in registers",
    "kc": "the most values of K in a cache block",
    "keep": "whether what a later sweep needs is stored",
    "mc": "the most rows in a cache block",
    "mr": "the rows of sums in registers",
    "nc": "the width of the packed panels",
    "nr": "the columns of sums in registers",
    "nv": "the vectors of sums in a row of registers",
    "pack": "whether the broadcast operand's rows are copied",
    "pipeline": "the stages of TVM's software pipeline",
    "reduced": "a factor of a reduced axis; axes count from the innermost, and factors from the outermost",
    "spatial": "a factor of a spatial axis; axes count from the innermost, and factors from the outermost",
    "split": "a factor of one of its splits",
    "splits": "the blocks that share the sums of one tile",
    "stages": "the stages of the pipeline of loads",
    "swap": "whether the operands change places",
    "threads": "the threads that run",
    "tile": "the outputs on a side of a Winograd tile",
    "tm": "the rows of a thread's outputs",
    "tma_store": "whether the output is stored through TMA",
    "tn": "the columns of a thread's outputs",
    "turns": "whether two consumers take alternate tiles",
    "unroll": "how far the innermost loop is unrolled",
    "vector": "the vector width of the copy of x, the copy of w, or the tiled stage",
    "warps_m": "a block's warps along M",
    "warps_n": "a block's warps along N",
    "width": "the columns of a tile of outputs",
}
FACTS = {
    "alignment": "the largest power of two, up to a limit, that divides the innermost extent",
    "blocks_on_busiest": "the blocks that the busiest SM runs",
    "blocks_per_unit": "the blocks for each SM",
    "body_unrolled": "the unrolling limit over the size of the innermost body",
    "conflicts": "the most words of one warp's read that fall in one bank",
    "copy_unrolled": "the unrolling limit over a thread's copies in a step",
    "fragment": "the values that a thread reads for the innermost level of the sum",
    "gathered": "how much is read value by value, and not as vectors",
    "in_flight_share": "the bytes on their way to all SMs, over what the memory moves in a microsecond",
    "in_registers": "2 if the sums fit in registers, and 1 if not",
    "instructions": "the instructions of the innermost work",
    "k_alignment": "the largest power of two, up to a limit, that divides the contiguous run of K",
    "k_tail": "1 plus the values of K that whole vectors leave over",
    "kernels": "the kernels of a chain",
    "l2_pressure": "the time that L2 needs for all SMs, over the time in which the busiest receives its tiles",
    "last_wave": "the blocks of the last wave for each SM",
    "longest_share": "the share of a chain's time that its heaviest kernel takes",
    "n_alignment": "the largest power of two, up to a limit, that divides N",
    "output_run": "a block's outputs that lie together in memory",
    "packed": "2 if an operand is packed, and 1 if not",
    "padded_loads": "the bytes of whole tiles, over those that are really loaded",
    "passes_on": "2 if a later kernel of the chain reads the output, and else 1",
    "persistent": "2 if a block works through many tiles, and 1 if not",
    "pipeline_turns": "a block's steps of K over the stages of its pipeline",
    "products_per_copy": "the products for each copy into shared memory",
    "products_per_read": "the products for each read of an operand",
    "received": "1 plus the share of the input that an earlier kernel of the chain wrote",
    "reduced_axes": "the axes that are summed over",
    "register_share": "the share of an SM's registers that one block takes",
    "registers": "the estimated registers of a thread",
    "resident": "the blocks that an SM has room for",
    "run": "the tile's values that lie together in memory",
    "scheduler_fill": "how evenly the resident warps fall on an SM's schedulers",
    "serial_steps": "the steps of K that the busiest SM runs one after another",
    "slowdown": "how much longer Triton takes than our kernel of the same tile, if it is not pipelined or spills",
    "spatial_axes": "the output's tiled axes",
    "spilled": "1 plus the registers that a thread spills",
    "step_cycles": "the estimated cycles of one step of K",
    "step_products": "a thread's products in one step of K",
    "step_unrolled": "the unrolling limit over the work of one step",
    "store_run": "a thread's outputs that lie together in memory",
    "store_sectors": "the memory sectors that one store of a warp touches",
    "streams": "the tensors of the output's size that the epilogue touches",
    "stride": "the convolution's stride",
    "thread_run": "a thread's values that lie together in the tile",
    "unit_fill": "the mean work of an SM or thread, over that of the busiest",
    "units_used": "the share of the SMs or cores that have work",
    "warps_per_unit": "the warps that an SM runs at once",
    "wave_footprint": "the bytes that one wave of blocks reads, over the L2 cache",
    "width_used": "the vectors' width over the CPU's widest",
    "words": "the words that one read of a warp touches",
    "x_share": "the share of the traffic from L2 that is x",
}
LOOPS = {
    "batches": "the batches",
    "column_blocks": "the cache blocks of columns",
    "column_tiles": "the innermost tiles of columns",
    "copy": "a thread's copies into shared memory",
    "k_blocks": "the blocks of K",
    "k_steps": "the steps within a block of K",
    "outer_tiles": "the outer level of a thread's outputs",
    "parallel_columns": "the columns that blocks or threads share out",
    "parallel_rows": "the rows that blocks or threads share out",
    "row_blocks": "the cache blocks of rows",
    "row_tiles": "the innermost tiles of rows",
    "threads": "the threads",
    "vectors": "the vectors of a row",
    "vthreads": "TVM's virtual threads",
    "waves": "the waves of blocks",
}
STORAGE = {
    "data": "its data",
    "partials": "the partial sums of split tiles",
    "sums": "the sums in registers",
    "w": "the second operand",
    "w_tile": "the second operand's tile",
    "x": "the first operand",
    "x_tile": "the first operand's tile",
    "y": "the output",
}
OPERATIONS = {
    "compute": "the arithmetic outside products",
    "copy": "copying an operand's tile",
    "fetch": "reading from main memory",
    "multiply": "multiplying",
    "pack": "packing an operand into panels",
    "reduce": "adding up partial sums",
    "reread": "reading tiles again from the nearest memory",
    "store": "the epilogue and storing the output",
    "stream": "bringing tiles in from the caches",
    "wait": "waiting for loads",
}
# The three numbers of each kind of node.
SLOTS = {
    "loop": (
        f"the trips of the loop over {{}}, {LOG}",
        f"how far one trip of the loop over {{}} advances, {LOG}",
        f"the share of the loop over {{}} that is not padding, {LOG}",
    ),
    "storage": (
        f"the size of {{}} over that of the memory that it should stay in, {LOG}",
        "the size of {} over that of the memory that it should stay in, up to 2",
        f"the reads of {{}} for each write, {LOG_1P}",
    ),
    "operation": (
        "the time of {} alone, over the whole estimate",
        f"the time of {{}} alone, over the whole estimate, {LOG}",
        f"the bytes of {{}} over the whole estimate, in GB/s, {LOG_1P}",
    ),
}
NODES = {"loop": LOOPS, "storage": STORAGE, "operation": OPERATIONS}
FURTHER_KERNEL = re.compile(r"kernel(\d+)_(.+)")
OF_OPERAND = re.compile(r"(?:([xw])_)?(.+?)(?:_([xw]))?")


def feature_meaning(name: str) -> str:
    """Says in one line what a column of `plan_features` holds.

    Example:
        >>> costmodel.feature_meaning("fact.resident")
        'the blocks that an SM has room for, as log2'
    """
    group, _, rest = name.partition(".")
    try:
        match group:
            case "estimate" if not rest:
                return f"the analytic estimate in microseconds, {LOG}"
            case "family" if rest:
                return f"1 if the kernel is of the family {rest}"
            case "task" if rest:
                return f"{TASK_SIZES.get(rest, f'the size that the task calls {rest}')}, {LOG_1P}"
            case "device":
                return f"{DEVICE_FACTS[rest]}, {LOG_1P}"
            case "knob" if rest:
                return _knob_meaning(rest)
            case "fact":
                return f"{_described(rest, FACTS)}, {LOG}"
        node, _, slot = rest.rpartition(".")
        return SLOTS[group][int(slot)].format(_described(node, NODES[group]))
    except (LookupError, ValueError):
        raise ModelError(f"there is no feature {name!r}; plan_features gives their names") from None


def _knob_meaning(name: str) -> str:
    knob, is_word, word = name.partition("=")
    owner = ", in a chain's second heaviest kernel" if knob.startswith("second.") else ""
    knob = knob.removeprefix("second.")
    try:
        meaning = _described(re.sub(r"\d*(\.\d+)?$", "", knob, count=1), KNOBS) + owner
    except LookupError:  # it is a user's or another tool's
        meaning = f"the kernel's own parameter {knob}"
    return f"1 if {meaning} is {word}" if is_word else f"{meaning}, {LOG_1P}"


def _described(name: str, meanings: dict[str, str]) -> str:
    """TVM's programs repeat some names for each operand, and for each kernel that has no tiles."""
    if name in meanings:
        return meanings[name]
    if further := FURTHER_KERNEL.fullmatch(name):
        return f"{meanings[further[2]]} (untiled kernel {further[1]})"
    if parts := OF_OPERAND.fullmatch(name):
        return f"{meanings[parts[2]]} (operand {parts[1] or parts[3]})"
    raise KeyError(name)
