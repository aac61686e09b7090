from nxrt.compiler import passes
from tests.compiler.verifier import verify

passes.watchers.append(verify)
