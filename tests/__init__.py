import os

# ORT's telemetry starts using the network some seconds into a process, and grows its memory.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
