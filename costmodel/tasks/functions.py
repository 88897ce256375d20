"""The functions and reductions of the expression language, with their meaning in NumPy."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Elementwise(NamedTuple):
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


def _comparison(test: np.ufunc) -> Elementwise:
    return Elementwise(2, lambda a, b: test(a, b).astype(np.result_type(a, b)), 2)


_sigmoid = _special("expit")
_normal_cdf = _special("ndtr")

FUNCTIONS = {
    "add": Elementwise(2, np.add),
    "sub": Elementwise(2, np.subtract),
    "mul": Elementwise(2, np.multiply),
    "div": Elementwise(2, np.divide, 8, positive=1),
    "pow": Elementwise(2, np.power, 400, positive=0),
    "neg": Elementwise(1, np.negative),
    "lt": _comparison(np.less),
    "le": _comparison(np.less_equal),
    "eq": _comparison(np.equal),
    "ne": _comparison(np.not_equal),
    "where": Elementwise(3, lambda test, a, b: np.where(test != 0, a, b), 2),
    "maximum": Elementwise(2, np.maximum, 3),
    "minimum": Elementwise(2, np.minimum, 3),
    "abs": Elementwise(1, np.abs),
    "square": Elementwise(1, np.square),
    "sqrt": Elementwise(1, np.sqrt, 10, positive=0),
    "rsqrt": Elementwise(1, lambda x: 1 / np.sqrt(x), 18, positive=0),
    "exp": Elementwise(1, np.exp, 15),
    "exp_subnormal": Elementwise(1, np.exp, 19),  # on a CPU, plain `exp` gives 0 in place of a subnormal number
    "log": Elementwise(1, np.log, 25, positive=0),
    "sin": Elementwise(1, np.sin, 300),
    "cos": Elementwise(1, np.cos, 300),
    "tanh": Elementwise(1, np.tanh, 30),
    "erf": Elementwise(1, _special("erf"), 30),
    "sigmoid": Elementwise(1, _sigmoid, 22),
    "relu": Elementwise(1, lambda x: np.maximum(x, 0)),
    "silu": Elementwise(1, lambda x: x * _sigmoid(x), 22),
    "gelu": Elementwise(1, lambda x: x * _normal_cdf(x), 24),
    "gelu_tanh": Elementwise(1, lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)), 26),
}
INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
REDUCTIONS = {
    "sum": Reduction(np.add, 0.0),
    "mean": Reduction(np.add, 0.0),
    "max": Reduction(np.maximum, -math.inf),
    "min": Reduction(np.minimum, math.inf),
}
