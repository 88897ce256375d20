"""Measures any program safely and stores the result. Internal: the public surface is `costmodel`."""
