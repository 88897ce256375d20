"""The error that models raise, and the checks of their settings."""

import math

from collectors.errors import UserError


class ModelError(UserError, ValueError):
    """A model cannot be found, read, trained or saved."""


def require_counts(**settings: object) -> None:
    """Raises unless each setting is a positive whole number."""
    for name, value in settings.items():
        if isinstance(value, bool) or not isinstance(value, int) or value < 1:
            raise ModelError(f"{name} is {value!r}, but must be a positive whole number")


def require_positive(**settings: object) -> None:
    """Raises unless each setting is a positive, finite number."""
    for name, value in settings.items():
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
            raise ModelError(f"{name} is {value!r}, but must be a positive number")
