"""One module for each tuner's files. `registry.py` lists them."""
