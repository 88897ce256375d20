"""The limits of tasks and of the expression language. docs/expressions.md states them."""

MAX_SIZE = 2**31 - 2**16  # kernels hold sizes in 32 bits, and round them up to whole tiles
MAX_TENSOR_VALUES = 2**48
MAX_AXES = 8
MAX_INPUTS = 64
MAX_PADDING = 1024  # beyond the axis's own size
MAX_NUMBER = 3.4028235e38  # the largest float32
MAX_TEXT_CHARACTERS = 20_000
MAX_STORED_CHARACTERS = 20 * MAX_TEXT_CHARACTERS  # records spell out each bracket, number and extent
MAX_STATEMENTS = 64
MAX_NESTING = 100
