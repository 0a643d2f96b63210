"""With this folder on PYTHONPATH, every process of benchmarks/gpu.py finds the stand-in as its real GPU."""

import sys
from pathlib import Path

_MODULES = {"gpu_check.stage", "hotloop.engine.core_proc", "hotloop.executor"}

if _MODULES.intersection(sys.orig_argv) and not any("torch-" in argument for argument in sys.orig_argv):
    sys.path.append(str(Path(__file__).parents[3]))
    from support.emulator.install import forever

    forever()
