"""An expression's text as Python's syntax tree, and errors that point into it. Nothing here is ever evaluated."""

import ast
import warnings
from functools import cached_property
from typing import Any

from costmodel.tasks.errors import TaskError, printable
from costmodel.tasks.limits import MAX_NESTING, MAX_STATEMENTS, MAX_TEXT_CHARACTERS

CONTEXT_CHARACTERS = 60  # of the line that an error shows, on each side of the fault
TOO_DEEP = f"the limit of nesting is {MAX_NESTING} levels; split the statement"


class SyntaxTree:
    def __init__(self, text: str, max_characters: int = MAX_TEXT_CHARACTERS) -> None:
        if not isinstance(text, str):
            raise TaskError(f"an expression is text, not a {type(text).__name__}")
        if len(text) > max_characters:
            raise TaskError(f"the expression has {len(text):,} characters, and the limit is {max_characters:,}")
        self._lines = text.splitlines() or [""]
        self.statements = self._parse()
        if not self.statements:
            raise TaskError("the expression is empty; write statements such as Y[i] = 2 * X[i]")
        if len(self.statements) > MAX_STATEMENTS:
            raise self.error(self.statements[MAX_STATEMENTS], f"the limit is {MAX_STATEMENTS} statements")
        self._check_nesting()

    @cached_property
    def subscripted_names(self) -> set[str]:
        """The names that have subscripts somewhere, and so are tensors."""
        return {node.value.id for node in self._subscripts if isinstance(node.value, ast.Name)}

    @cached_property
    def index_names(self) -> set[str]:
        """The names that appear inside a subscript."""
        nodes = (node for subscript in self._subscripts for node in ast.walk(subscript.slice))
        return {node.id for node in nodes if isinstance(node, ast.Name)}

    def error(self, node: Any, cause: str) -> TaskError:
        """An error that shows the node's line, with marks under the node."""
        # Python counts a node's columns in bytes.
        line = self._lines[node.lineno - 1].lstrip().encode()
        end_byte = node.end_col_offset if node.end_lineno == node.lineno else len(line)
        start = len(line[: node.col_offset].decode())
        end = len(line[:end_byte].decode())
        return self._error(node.lineno, start, end, cause)

    @property
    def _subscripts(self) -> list[ast.Subscript]:
        nodes = (node for statement in self.statements for node in ast.walk(statement))
        return [node for node in nodes if isinstance(node, ast.Subscript)]

    def _error(self, line_number: int, start: int, end: int, cause: str) -> TaskError:
        line = self._lines[min(line_number, len(self._lines)) - 1].replace("\t", " ")
        code = line.lstrip()
        column = len(line) - len(code) + start + 1
        left = max(0, start - CONTEXT_CHARACTERS)
        shown = "".join(letter if letter.isprintable() else "?" for letter in code[left : start + CONTEXT_CHARACTERS])
        marks = " " * (start - left) + "^" * min(max(1, end - start), CONTEXT_CHARACTERS)
        return TaskError(f"line {line_number}, column {column}: {printable(cause)}\n    {shown}\n    {marks}")

    def _parse(self) -> list[ast.stmt]:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse("\n".join(line.lstrip() for line in self._lines)).body
        except SyntaxError as error:
            start = max(0, (error.offset or 1) - 1)
            raise self._error(error.lineno or 1, start, start, error.msg) from None
        except (RecursionError, MemoryError):
            raise TaskError(TOO_DEEP) from None
        except ValueError as error:
            raise TaskError(f"the expression is not plain text: {error}") from None

    def _check_nesting(self) -> None:
        level: list[ast.AST] = list(self.statements)
        for _ in range(MAX_NESTING):
            level = [child for node in level for child in ast.iter_child_nodes(node) if hasattr(child, "lineno")]
        if level:
            raise self.error(level[0], TOO_DEEP)


def axes_of(node: ast.Subscript) -> list[ast.expr]:
    return node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
