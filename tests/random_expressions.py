"""Seeded random expressions: chains of products, windows, reductions and elementwise work, at ragged sizes."""

import random

import costmodel

UNARY = ["relu({})", "gelu({})", "gelu_tanh({})", "silu({})", "sigmoid({})", "tanh({})", "erf({})", "abs({})", "-({})"]
UNARY += ["exp(-abs({}))", "sqrt(abs({}) + 1)", "log(abs({}) + 0.5)", "sin({})", "({})**2 / 4", "({})"]
BINARY = ["{} + {}", "{} - {}", "{} * {}", "{} / (2 + abs({}))", "max({}, {})", "minimum({}, {})"]
BINARY += ["where(i <= j + 2, {}, {})"]


class Writer:
    """Each step makes a matrix of the last one, which may have a batch axis before it."""

    def __init__(self, seed, largest):
        self.random, self.largest, self.shapes, self.lines = random.Random(seed), largest, {}, []
        self.lead = [self.random.randint(2, 3)] * (self.random.random() < 0.3)
        self.b = "b," * len(self.lead)
        self.rows, self.columns = self.size(), self.size()
        self.last, self.flipped = self.tensor(*self.lead, self.rows, self.columns), False

    def size(self):
        choices = self.random.randint(1, 9), self.random.randint(1, self.largest), 8 * self.random.randint(1, 5)
        return self.random.choice(choices)

    def tensor(self, *shape):
        self.shapes[name := f"T{len(self.shapes)}"] = shape
        return name

    def read(self, i, j):
        return f"{self.last}[{self.b}{j},{i}]" if self.flipped else f"{self.last}[{self.b}{i},{j}]"

    def other(self):
        axes = self.random.choice(["i", "j", "ij", "ji", ""])
        return f"{self.tensor(*({'i': self.rows, 'j': self.columns}[axis] for axis in axes))}[{','.join(axes) or '()'}]"

    def elementwise(self, value=None):
        value = self.random.choice(UNARY).format(value or self.read("i", "j"))
        return self.random.choice(BINARY).format(value, self.other())

    def product(self):
        depth, self.columns = self.columns, self.size()
        lead = self.lead if self.random.random() < 0.7 else []
        axes, shape = self.random.choice([("j,k", (self.columns, depth)), ("k,j", (depth, self.columns))])
        operand = self.random.choice(["{}", "{}", *UNARY[:2]]).format(self.read("i", "k"))
        value = f"sum({operand} * {self.tensor(*lead, *shape)}[{'b,' * len(lead)}{axes}])"
        return self.elementwise(value) if self.random.random() < 0.5 else value

    def window(self):
        stride, taps = self.random.randint(1, 2), self.random.randint(2, 3)
        if self.random.random() < 0.5:
            self.columns = -(-self.columns // stride)
            return f"{self.random.choice(['max', 'min', 'mean'])}({self.read('i', f'{stride}*j+r-1')}, r={taps})"
        depth, self.rows, self.columns = self.columns, -(-self.rows // stride), self.size()
        return f"sum({self.read(f'{stride}*i+r-1', 'k')} * {self.tensor(self.columns, taps, depth)}[j,r,k])"

    def normalised(self):
        along = self.read("i", "k") if self.random.random() < 0.7 else self.read("k", "j")
        forms = ["{0} - max({1})", "{0} * rsqrt(mean({1}**2) + 0.1)", "exp(tanh({0})) / sum(exp(tanh({1})))"]
        return self.random.choice(forms).format(self.read("i", "j"), along)

    def task(self, dtype):
        for _ in range(self.random.randint(1, 3)):
            value = self.random.choice([self.elementwise, self.product, self.product, self.window, self.normalised])()
            self.flipped = self.random.random() < 0.2
            self.last = self.tensor(*self.lead, *(self.rows, self.columns)[:: -1 if self.flipped else 1])
            self.lines.append(f"{self.read('i', 'j')} = {value}")
        if self.random.random() < 0.2:
            self.lines.append(f"Y[{self.b}j] = {self.random.choice(['sum', 'max'])}({self.read('i', 'j')})")
        inputs = [name for name in self.shapes if not any(line.startswith(f"{name}[") for line in self.lines)]
        frozen = inputs[1:] if self.random.random() < 0.3 else []
        return costmodel.expression("\n".join(self.lines), self.shapes, dtype, frozen=frozen)


def random_task(seed, dtype, largest=70):
    return Writer(seed, largest).task(dtype)
