"""The error of a search or an export that has no kernel to give."""

from collectors.errors import UserError


class TuningError(UserError, RuntimeError):
    """A search ended without a kernel that gives the right result."""
