"""Running and timing C programs on this machine."""
