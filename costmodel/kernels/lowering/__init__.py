"""From a formula to stages, each of which is one kernel."""
