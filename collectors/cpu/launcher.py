"""Calls a compiled C program."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial

from collectors.bench import LaunchError
from collectors.builder import Binary
from collectors.program import Launch, Pointer, Scratch, Value


class CpuLauncher:
    """One step of a built C program. It must outlive the arguments that it packs, which point to its values."""

    def __init__(self, binary: Binary, launch: Launch) -> None:
        try:
            self.entry = ctypes.CDLL(binary.path)[binary.entry]
        except (OSError, AttributeError) as error:
            raise LaunchError(str(error)) from None
        self.entry.argtypes = [ctypes.c_void_p]
        self.entry.restype = None
        self._arguments = launch.arguments
        self._values = {
            argument: ctypes.create_string_buffer(argument.raw)
            for argument in launch.arguments
            if isinstance(argument, Value)
        }

    def bind(self, addresses: Sequence[int], scratch: Callable[[Scratch], int], stream: int) -> Callable[[], object]:
        return partial(self.entry, self.pack(addresses, scratch))

    def pack(self, addresses: Sequence[int], scratch: Callable[[Scratch], int]) -> ctypes.Array[ctypes.c_void_p]:
        """What `entry` takes, given the address of each buffer."""
        packed = (ctypes.c_void_p * len(self._arguments))()
        for index, argument in enumerate(self._arguments):
            if isinstance(argument, Pointer):
                packed[index] = addresses[argument.buffer]
            elif isinstance(argument, Scratch):
                packed[index] = scratch(argument)
            else:
                assert isinstance(argument, Value)
                packed[index] = ctypes.addressof(self._values[argument])
        return packed
