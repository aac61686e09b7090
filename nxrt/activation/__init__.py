"""Puts nxrt into the sessions that other packages create: `nxrt.enable` and `nxrt exec`.

`switch` installs an adapter for each library that creates sessions, once that is imported:
`inference_session` for ORT's Python API, and `genai` for onnxruntime-genai. `nxrt exec` reaches
`switch` in every process of a tree through `startup/sitecustomize.py`.
"""
