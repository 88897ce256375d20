"""Errors that a user can act on. The command line prints them without a traceback."""


class UserError(Exception):
    """Bad input, as opposed to a fault of ours."""


class DeviceError(UserError, RuntimeError):
    """The device, its driver or its compiler is missing or cannot do what was asked."""


class DatasetError(UserError, ValueError):
    """A dataset cannot be read or written."""


class TooLarge(DeviceError):
    """A task's tensors do not fit in memory."""
