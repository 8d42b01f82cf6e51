"""The GPU tests and every GPU timing in one command: `python -m benchmarks.gpu_check`."""
