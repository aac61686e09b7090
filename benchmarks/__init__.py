"""The workloads and the command that measures them: `python -m benchmarks --help`."""
