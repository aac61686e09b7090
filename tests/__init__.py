import os
from pathlib import Path

# ORT's telemetry starts using the network some seconds into a process, and grows its memory.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# The tests sign compiled models with a key of their own, never with the user's.
os.environ["NXRT_CONFIG_DIR"] = str(Path(__file__).parents[1] / ".pytest_cache" / "nxrt-config")
