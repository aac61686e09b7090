import os

# A process has one kind of GPU for good, so test_processes.py starts one for each kind.
collect_ignore = [] if os.environ.get("NXRT_TEST_GPU") else ["on_device"]
