import itertools
import operator
import random

import numpy as np
import pytest

from costmodel.tasks.symbols import Point, Scope, maximum, minimum

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, maximum, minimum]
BRANCHING = [min, max, lambda a, b: a if a else b, lambda a, b: int(a) + b, lambda a, b: abs(a) - (a < b)]


def random_program(picker, functions, depth):
    if not depth:
        leaf = picker.choice([0, 1, 2, None, None])
        number = picker.randint(-6, 12)
        return lambda sizes: number if leaf is None else sizes[leaf]
    function = picker.choice(functions)
    left, right = (random_program(picker, functions, picker.randrange(depth)) for _ in range(2))
    return lambda sizes: function(left(sizes), right(sizes))


@pytest.mark.parametrize("functions", [ARITHMETIC, ARITHMETIC + BRANCHING])
def test_a_symbolic_result_is_right_wherever_its_guards_hold(functions):
    picker = random.Random(0)
    checked = 0
    for _ in range(400):
        program = random_program(picker, functions, 4)
        scope = Scope([picker.randint(2, 9), picker.randint(2, 9), picker.randint(-3, 9)], [2, 2, None])
        try:
            result = program(scope.symbols)
        except ZeroDivisionError:
            continue
        assert Point(scope.hints).satisfies(scope)
        for values in [scope.hints, *itertools.product((2, 3, 8), (2, 7), (-2, 0, 5))]:
            if (point := Point(values)).satisfies(scope):
                assert point(result) == program(values)
                checked += 1
    assert checked > 4000


def test_what_can_be_proved_notes_no_guard():
    scope = Scope([4, 16], [2, 2])
    batch, tokens = scope.symbols
    assert batch * (tokens + 1) * 384 // (tokens + 1) == 384 * batch
    assert divmod(384, 1152 * tokens) == (0, 384)
    assert divmod(128 * (tokens - 1), 128 * tokens) == (0, 128 * tokens - 128)
    assert tokens + np.where(True, batch, 0) == batch + tokens
    assert tokens - 1 < tokens and batch * tokens >= 4 and -(-tokens // 6) > 0
    assert np.minimum(tokens, np.int64(2) * tokens) == tokens
    assert not scope.guards


def test_a_plain_number_pins_a_size():
    for use in (int, float, str, range, "{}".format, lambda size: size**-0.5):
        scope = Scope([16], [2])
        use(scope.symbols[0])
        assert [Point([size]).satisfies(scope) for size in (15, 16, 17)] == [False, True, False]
