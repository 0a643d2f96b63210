"""The parts of benchmarks/gpu.py. Until a stage has a process of its own, only the standard library is imported."""
