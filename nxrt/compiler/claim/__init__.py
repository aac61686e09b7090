"""Decides which nodes nxrt takes from ORT, and groups them into partitions."""
