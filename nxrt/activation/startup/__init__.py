"""`nxrt exec` puts this folder on PYTHONPATH, for interpreters of any version and environment.

So `sitecustomize` and its hook import no part of nxrt at start-up, and keep to
the syntax of Python 3.6.
"""
