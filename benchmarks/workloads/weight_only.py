"""MatMulNBits from one row to many, which should show no cliff."""

import numpy as np

from benchmarks.workload import Random, Workload, graph


def n_bits(rows: int, bits: int, accuracy: int, size: int = 2048, block: int = 32) -> Workload:
    text = f"""(float[M, {size}] x) => (float[M, {size}] y) {{
        y = com.microsoft.MatMulNBits<K = {size}, N = {size}, bits = {bits}, block_size = {block},
                                      accuracy_level = {accuracy}>(x, codes, scales)
    }}"""
    constants = {
        "codes": Random((size, size // block, block * bits // 8), np.uint8, 256),
        "scales": Random((size, size // block), scale=0.01),
    }
    name = f"nbits{bits}-{'int8' if accuracy == 4 else 'float'}-rows{rows}"
    tolerance = 1e-2 if accuracy == 4 else 2e-4
    return graph(name, text, {"x": Random((rows, size))}, constants, tolerance=tolerance)


WORKLOADS = [
    *(n_bits(rows, 4, level) for level in (0, 4) for rows in (1, 8, 9, 17, 33, 64, 256)),
    *(n_bits(rows, 8, level) for level in (0, 4) for rows in (1, 64)),
]
