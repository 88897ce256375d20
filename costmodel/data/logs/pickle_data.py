"""Reads the plain data in a pickle by walking its opcodes. No class is looked up, and nothing in the file is run."""

import pickletools
from dataclasses import dataclass
from typing import Any

CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
LITERAL_PREFIXES = ("INT", "BININT", "LONG1", "LONG4", "FLOAT", "BINFLOAT")
LITERAL_SUFFIXES = ("STRING", "UNICODE", "UNICODE8", "BYTES", "BYTES8", "BYTEARRAY8")
LIST_MAKERS = ("EMPTY_LIST", "EMPTY_TUPLE", "LIST", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3")
MEMO_WRITERS = ("PUT", "BINPUT", "LONG_BINPUT")
MEMO_READERS = ("GET", "BINGET", "LONG_BINGET")
MAX_OPCODES = 2_000_000


@dataclass(eq=False, repr=False)
class Opaque:
    """Stands for an object that unpickling would have made."""

    state: Any = None  # what its `__setstate__` would have been given


def pickled_data(contents: bytes) -> Any:
    """Returns numbers, text, lists (also for tuples), dicts with their text keys only, and `Opaque` for all else.

    Raises ValueError if the bytes are no whole pickle.
    """
    machine = _Machine()
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(contents)):
            if count == MAX_OPCODES:
                raise ValueError(f"it has more than {MAX_OPCODES:,} opcodes")
            if opcode.name == "STOP":
                break
            machine.step(opcode, argument)
        return machine.stack[-1]
    except (LookupError, OverflowError):
        raise ValueError("its opcodes do not fit together") from None


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []  # the stack's height at each
        self._memo: dict[int, Any] = {}

    def step(self, opcode: pickletools.OpcodeInfo, argument: Any) -> None:
        name = opcode.name
        if name == "MARK":
            self._marks.append(len(self.stack))
        elif name == "MEMOIZE":
            self._memo[len(self._memo)] = self.stack[-1]
        elif name in MEMO_WRITERS:
            self._memo[argument] = self.stack[-1]
        elif name in MEMO_READERS:
            self.stack.append(self._memo[argument])
        elif name == "DUP":
            self.stack.append(self.stack[-1])
        else:
            operands = self._pop_operands(opcode)
            if opcode.stack_after:
                self.stack.append(_result(name, argument, operands))

    def _pop_operands(self, opcode: pickletools.OpcodeInfo) -> list[Any]:
        takes = opcode.stack_before
        if pickletools.markobject in takes:
            start = self._marks.pop() - takes.index(pickletools.markobject)
        else:
            start = len(self.stack) - len(takes)
        if start < 0:
            raise IndexError(start)
        operands = self.stack[start:]
        del self.stack[start:]
        return operands


def _result(name: str, argument: Any, operands: list[Any]) -> Any:
    if name in CONSTANTS:
        return CONSTANTS[name]
    if name == "LONG" or name.startswith(LITERAL_PREFIXES) or name.endswith(LITERAL_SUFFIXES):
        return argument
    if name in LIST_MAKERS:
        return operands
    if name in ("EMPTY_DICT", "DICT"):
        return _text_keyed(operands)
    if name in ("APPEND", "APPENDS", "SETITEM", "SETITEMS", "BUILD"):
        return _filled(operands[0], name, operands[1:])
    return Opaque()


def _filled(target: Any, name: str, items: list[Any]) -> Any:
    if isinstance(target, list) and name.startswith("APPEND"):
        target.extend(items)
    elif isinstance(target, dict) and name.startswith("SETITEM"):
        target.update(_text_keyed(items))
    elif isinstance(target, Opaque) and name == "BUILD":
        target.state = items[0]
    return target


def _text_keyed(keys_and_values: list[Any]) -> dict[str, Any]:
    pairs = zip(keys_and_values[::2], keys_and_values[1::2], strict=True)
    return {key: value for key, value in pairs if isinstance(key, str)}
