"""The CPU kernel families."""
