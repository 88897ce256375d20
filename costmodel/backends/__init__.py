"""One package for each kind of device: its kernel families, and how its programs are launched and timed."""
