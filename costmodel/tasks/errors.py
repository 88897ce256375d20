"""What a bad task raises."""


class TaskError(ValueError):
    """A task is misspelt, impossible, or not supported on the device."""
