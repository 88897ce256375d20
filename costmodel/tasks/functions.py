"""The functions and reductions of the expression language, with their meaning in NumPy."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class ScalarFunction(NamedTuple):
    arity: int
    meaning: Callable[..., Any]
    instructions: int = 1  # roughly, for each vector
    positive: int | None = None  # the position of the argument whose check data must stay above 0


class Reduction(NamedTuple):
    combine: np.ufunc
    identity: float


def _special(name: str) -> Callable[[Any], Any]:
    def apply(x: Any) -> Any:
        import scipy.special  # slow to import, and few expressions need it

        return getattr(scipy.special, name)(x)

    return apply


def _comparison(test: np.ufunc) -> ScalarFunction:
    return ScalarFunction(2, lambda a, b: test(a, b).astype(np.result_type(a, b)), 2)


_sigmoid = _special("expit")
_normal_cdf = _special("ndtr")

FUNCTIONS = {
    "add": ScalarFunction(2, np.add),
    "sub": ScalarFunction(2, np.subtract),
    "mul": ScalarFunction(2, np.multiply),
    "div": ScalarFunction(2, np.divide, 8, positive=1),
    "pow": ScalarFunction(2, np.power, 400, positive=0),
    "neg": ScalarFunction(1, np.negative),
    "lt": _comparison(np.less),
    "le": _comparison(np.less_equal),
    "eq": _comparison(np.equal),
    "ne": _comparison(np.not_equal),
    "where": ScalarFunction(3, lambda test, a, b: np.where(test != 0, a, b), 2),
    "maximum": ScalarFunction(2, np.maximum, 3),
    "minimum": ScalarFunction(2, np.minimum, 3),
    "abs": ScalarFunction(1, np.abs),
    "square": ScalarFunction(1, np.square),
    "sqrt": ScalarFunction(1, np.sqrt, 10, positive=0),
    "rsqrt": ScalarFunction(1, lambda x: 1 / np.sqrt(x), 18, positive=0),
    "exp": ScalarFunction(1, np.exp, 15),
    "exp_subnormal": ScalarFunction(1, np.exp, 19),  # on a CPU, plain `exp` gives 0 in place of a subnormal number
    "log": ScalarFunction(1, np.log, 25, positive=0),
    "sin": ScalarFunction(1, np.sin, 300),
    "cos": ScalarFunction(1, np.cos, 300),
    "tanh": ScalarFunction(1, np.tanh, 30),
    "erf": ScalarFunction(1, _special("erf"), 30),
    "sigmoid": ScalarFunction(1, _sigmoid, 22),
    "relu": ScalarFunction(1, lambda x: np.maximum(x, 0)),
    "silu": ScalarFunction(1, lambda x: x * _sigmoid(x), 22),
    "gelu": ScalarFunction(1, lambda x: x * _normal_cdf(x), 24),
    "gelu_tanh": ScalarFunction(1, lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)), 26),
}
INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
REDUCTIONS = {
    "sum": Reduction(np.add, 0.0),
    "mean": Reduction(np.add, 0.0),
    "max": Reduction(np.maximum, -math.inf),
    "min": Reduction(np.minimum, math.inf),
}
