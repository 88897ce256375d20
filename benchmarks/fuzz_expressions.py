"""Feeds the expression language odd texts and shapes. Each must give a task or a short message, within caps.

Inputs are written at random by the language's grammar, or are mutations of sound ones. A task must read back from its
stored definition as itself. Some are also lowered to source for a CPU and a GPU. An input that fails is saved in
`--out`, and the exit status is then 1. A seed always gives the same inputs.
"""

import argparse
import json
import random
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from fuzzing import Failure, Input, add_fuzz_options, check_messages, fuzz

import costmodel
from collectors.device import Device
from collectors.targets import find_targets
from costmodel.data.replay import recorded_devices
from costmodel.programs import catalog
from costmodel.tasks.functions import FUNCTIONS, INFIX, REDUCTIONS
from costmodel.tasks.names import recorded_expression
from costmodel.tasks.operators import Operator
from costmodel.tasks.printer import text_of

Shapes = dict[str, Any]

LOWERED_SHARE = 0.1  # of the inputs, since lowering takes far longer than parsing
SOUND_TASKS = [
    *("matmul-8x9x10-tn", "bmm-b2-8x9x10", "conv2d-b1-9x9x16-o8-f3s1-frozen", "conv2d-b1-9x9x8-o8-f3s2d2g2"),
    *("depthwise-b1-9x9x8-f3s1", "maxpool-b1-9x9x8-f3s2", "softmax-4x50", "layernorm-4x50", "gatedmlp-4x8x16"),
    "attention-b1-h2-5x7x8-causal",
]
TOKEN = re.compile(r"\w+|\s+|.", re.DOTALL)
ODD_TOKENS = [
    *("0", "1", "-1", "7", "1024", "65537", str(2**31), str(2**48), "9" * 400, "9" * 5000, "0x" + "f" * 5000),
    *("0.5", "-0.0", "1e-50", "3e38", "1e39", "1e999", "1j", "True", "None", "...", "inf", "nan", "pi", "f'{i}'"),
    *("(", ")", "[", "]", "()", "{", ",", ":", ";", "=", "+=", ":=", "**", "*", "//", "%", "@", "^", "<", "==", "."),
    *("\n", "\r", "\f", "\\\n", "\t", "#", "\0", "\ud800", "\u2028", "\ufeff", "显卡", "\uff49", "x" * 3000),
    *("if", "else", "lambda", "for", "not", "r=3", "**k", "(" * 300, "-" * 3000, *FUNCTIONS, *REDUCTIONS),
]
ODD_SIZES = [0, 1, 1, 2, -1, 4097, 70_001, 2**24, 2**31 - 2**16, 2**31, 10**400, 2.0, float("nan"), True, None, "8", []]
ODD_SHAPES = [[], [1] * 8, [1] * 9, [2] * 8, 5, None, "", "8x8", {}, {"a": 1}, [[3]], [3] * 5000]
ODD_NAMES = ["", "i", "r", "sum", "inf", "t0", "y", "显卡", "\ud800", "a b", "x" * 3000]
INDICES = "ijkl"
INPUT_RANKS = {"A": 0, "B": 1, "C": 2, "D": 2, "E": 3}


class Writer:
    """Writes statements that are mostly sound, because every axis has one size."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._ranks = dict(INPUT_RANKS)

    def statements(self, count: int, depth: int) -> str:
        lines = []
        for number in range(count):
            indices = self._rng.sample(INDICES, self._rng.randint(0, 3))
            value = self._value(indices, depth)
            name = f"T{number}"
            if indices:  # so that each index has an extent
                value += f" * {'ABCE'[len(indices)]}[{','.join(indices)}]"
            lines.append(f"{name}[{','.join(indices) or '()'}] = {value}")
            self._ranks[name] = len(indices)
        return "\n".join(lines)

    def _value(self, indices: list[str], depth: int) -> str:
        rng = self._rng
        roll = rng.random()
        if depth == 0 or roll < 0.15:
            return rng.choice([self._load(indices)] * 4 + [*indices, "2", "0", "0.5", "-inf", "1e-45", "3e38"])
        if roll < 0.4:
            index = f"r{len(indices)}"
            inner = [*indices, index]
            term = f"{self._value(inner, depth - 1)} * C[{rng.choice(inner)},{index}]"
            return f"{rng.choice(list(REDUCTIONS))}({term})"
        function = rng.choice([*FUNCTIONS, *INFIX, *INFIX])
        arguments = [self._value(indices, depth - 1) for _ in range(FUNCTIONS[function].arity)]
        if function in INFIX:
            return f"({arguments[0]} {INFIX[function]} {arguments[1]})"
        return f"-({arguments[0]})" if function == "neg" else f"{function}({', '.join(arguments)})"

    def _load(self, indices: list[str]) -> str:
        rng = self._rng
        name = rng.choice([*self._ranks, *list(self._ranks)[-1:] * 4])  # the last most, so that chains grow
        forms = ["{0}"] * 12 + ["0", "{0}+1", "{0}-1", "2*{0}", "1-{0}", "{0}+{1}", "{0}-{1}", "0*{0}"]
        choices = indices or ["0"]
        subscripts = [rng.choice(forms).format(*rng.choices(choices, k=2)) for _ in range(self._ranks[name])]
        return f"{name}[{','.join(subscripts) or '()'}]"


def written(rng: random.Random) -> tuple[str, Shapes]:
    count, depth = rng.choice([(1, 2), (1, 6), (3, 3), (8, 2), (64, 1), (64, 3)])
    text = Writer(rng).statements(count, depth)
    size = rng.choice([1, 2, 5, 8, 40, 5000])
    return text, {name: [size] * rank for name, rank in INPUT_RANKS.items() if f"{name}[" in text}


def sound(rng: random.Random) -> tuple[str, Shapes]:
    formula = costmodel.task(rng.choice(SOUND_TASKS)).formula
    return text_of(formula), dict(formula.shapes)


def mutated_text(text: str, rng: random.Random) -> str:
    """Replaces some tokens by odd ones or by others of the text, or repeats a run of them."""
    tokens = TOKEN.findall(text)
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(tokens))
        end = start + rng.choice([0, 1, 1, 1, 3, 10])
        repeated = tokens[start:end] * rng.choice([0, 2, 50, 2000])
        tokens[start:end] = rng.choice([[rng.choice(ODD_TOKENS)], [rng.choice(tokens or ODD_TOKENS)], repeated])
    return "".join(tokens)


def renamed(text: str, shapes: Shapes, rng: random.Random) -> tuple[str, Shapes]:
    old = rng.choice(re.findall(r"[A-Za-z]\w*", text) or [""])
    new = rng.choice(ODD_NAMES)
    text = "".join(new if token == old else token for token in TOKEN.findall(text))
    return text, {new if name == old else name: shape for name, shape in shapes.items()}


def mutated_shapes(shapes: Shapes, rng: random.Random) -> Shapes:
    name = rng.choice([*shapes, *shapes, rng.choice(ODD_NAMES)])
    roll = rng.random()
    if roll < 0.1:
        return {other: shape for other, shape in shapes.items() if other != name}
    if roll < 0.3 or not shapes.get(name):
        return shapes | {name: rng.choice(ODD_SHAPES)}
    # One size changes everywhere, so that the axes still agree.
    old = rng.choice(shapes[name])
    new = rng.choice(ODD_SIZES)
    return {other: [new if size == old else size for size in shape] for other, shape in shapes.items()}


def random_input(rng: random.Random) -> Input:
    text, shapes = rng.choice([written, sound])(rng)
    if rng.random() < 0.1:
        text, shapes = renamed(text, shapes, rng)
    if rng.random() < 0.4:
        text = mutated_text(text, rng)
    if rng.random() < 0.3:
        shapes = mutated_shapes(shapes, rng)
    frozen = [name for name in [*shapes, rng.choice(ODD_NAMES)] if rng.random() < 0.03]
    arguments = {"text": text, "shapes": shapes, "frozen": frozen}
    return Input("expression.json", json.dumps([arguments, rng.random() < LOWERED_SHARE]).encode())


def check(given: Input, devices: list[Device]) -> str:
    arguments, lowers = json.loads(given.data)
    task = result_or_message(partial(costmodel.expression, **arguments))
    if task is None:
        return "refused"
    if task.recorded_sizes and recorded_expression(task.name, task.dtype, task.recorded_sizes) != task:
        raise Failure("its stored definition gives another task")
    if not lowers:
        return "parsed"
    programs = [result_or_message(partial(first_program, task, device)) for device in devices]
    return "lowered" if all(programs) else "refused when lowered"


def first_program(task: Operator, device: Device) -> object:
    task = catalog.on_device(task, device)
    schedule = catalog.space(task, device)[0]
    costmodel.load_model("analytic").predict(task, device, [schedule])
    return catalog.program(task, schedule, device)


def result_or_message(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except costmodel.TaskError as refusal:
        check_messages([str(refusal)])
        return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_fuzz_options(parser, out="runs/fuzz-expressions")
    options = parser.parse_args()
    devices = [find_targets("cpu")[0].device, recorded_devices("h100")["h100"]]
    fuzz(options, random_input, partial(check, devices=devices))


if __name__ == "__main__":
    main()
