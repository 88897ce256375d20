"""Whole networks that others have timed, and the boards on which they are predicted."""
