"""Settings that must be made before anything is imported. pyproject.toml loads this module as a plug-in."""

import gc
import os
import sys
from pathlib import Path

# Tests start some hundred processes, and without bytecode each spends most of its time compiling NumPy and pandas.
# Containers often switch it off, so it is kept here, and nothing is written among the installed packages.
if sys.dont_write_bytecode:
    sys.dont_write_bytecode = False
    sys.pycache_prefix = str(Path(__file__).parents[1] / ".pytest_cache/bytecode")
    os.environ["PYTHONDONTWRITEBYTECODE"] = ""
    os.environ["PYTHONPYCACHEPREFIX"] = sys.pycache_prefix

# OpenMP's idle threads would otherwise spin on the core that a test in another process needs.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# At its usual pace, the cycle collector walks the objects of torch, TVM and pandas again and again.
gc.set_threshold(50_000)
