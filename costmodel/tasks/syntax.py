"""An expression's text as Python's syntax tree, and errors that point into it. Nothing here is ever evaluated."""

import ast
import warnings

from costmodel.tasks.errors import TaskError

LONGEST_TEXT = 20_000
DEEPEST = 100
MOST_STATEMENTS = 64
SHOWN = 60  # characters of the line, on each side of a fault


class Text:
    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise TaskError(f"an expression is text, not a {type(text).__name__}")
        if len(text) > LONGEST_TEXT:
            raise TaskError(f"the expression has {len(text):,} characters, and the limit is {LONGEST_TEXT:,}")
        self._lines = text.splitlines() or [""]
        self.statements = self._parse()
        if not self.statements:
            raise TaskError("the expression is empty; write statements such as Y[i] = 2 * X[i]")
        if len(self.statements) > MOST_STATEMENTS:
            raise self.error(self.statements[MOST_STATEMENTS], f"the limit is {MOST_STATEMENTS} statements")
        level: list[ast.AST] = list(self.statements)
        for _ in range(DEEPEST):
            level = [child for node in level for child in ast.iter_child_nodes(node) if hasattr(child, "lineno")]
        if level:
            raise self.error(level[0], f"the limit of nesting is {DEEPEST} levels; split the statement")

    def error(self, node: ast.AST, cause: str) -> TaskError:
        first, start, last, end = (getattr(node, name) for name in ast.expr._attributes)
        encoded = self._lines[first - 1].lstrip().encode()
        start, end = (len(encoded[:offset].decode()) for offset in (start, end if last == first else len(encoded)))
        return self._error(first, start, end, cause)

    def _error(self, number: int, start: int, end: int, cause: str) -> TaskError:
        line = self._lines[min(number, len(self._lines)) - 1].replace("\t", " ")
        column, left = start + len(line) - len(line.lstrip()) + 1, max(0, start - SHOWN)
        shown = "".join(letter if letter.isprintable() else "?" for letter in line.lstrip()[left : start + SHOWN])
        marks = " " * (start - left) + "^" * min(max(1, end - start), SHOWN)
        return TaskError(f"line {number}, column {column}: {cause}\n    {shown}\n    {marks}")

    def _parse(self) -> list[ast.stmt]:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse("\n".join(line.lstrip() for line in self._lines)).body
        except SyntaxError as error:
            start = max(0, (error.offset or 1) - 1)
            raise self._error(error.lineno or 1, start, start, error.msg) from None
        except (RecursionError, MemoryError):
            raise TaskError(f"the limit of nesting is {DEEPEST} levels; split the statement") from None
        except ValueError as error:
            raise TaskError(f"the expression is not plain text: {error}") from None
