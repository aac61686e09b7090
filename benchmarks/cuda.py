"""Times the CUDA provider with its inputs and outputs on the GPU. See scripts/validate_cuda.py."""

import statistics
import time
from collections.abc import Callable, Mapping

import numpy as np
import onnx.parser
import onnxruntime as ort

import nxrt
from benchmarks.workload import Array
from nxrt.abi.gpu.backend import NVIDIA

_CHAIN = """<ir_version: 10, opset_import: ["" : 21]> chain (float[n] x) => (float[n] y) {
    a = Mul(x, x)  b = Add(a, x)  c = Tanh(b)  d = Sub(c, x)  e = Relu(d)  y = Mul(e, x) }"""


def median_seconds(run: Callable[[], object], repeats: int) -> float:
    """`run` must wait for its work. The first quarter of the calls warm up."""
    times = []
    for _ in range(repeats + repeats // 3):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times[-repeats:])


def _on_gpu(array: Array) -> ort.OrtValue:
    return ort.OrtValue.ortvalue_from_numpy(array, "gpu", 0, NVIDIA)


def run_seconds(model: str | bytes, feeds: Mapping[str, Array], repeats: int) -> float:
    session = nxrt.session(model, device="cuda", strict=True, device_id=0)
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_ortvalue_input(name, _on_gpu(array))
    for output, array in zip(session.get_outputs(), session.run(None, feeds), strict=True):
        binding.bind_ortvalue_output(output.name, _on_gpu(array))
    return median_seconds(lambda: session.run_with_iobinding(binding), repeats)


def chain_and_copy_seconds(count: int, repeats: int) -> tuple[float, float]:
    """Six fused ops and a copy within the GPU. Each reads and writes `count` floats once."""
    x = np.random.default_rng(0).standard_normal(count, np.float32)
    chain = run_seconds(onnx.parser.parse_model(_CHAIN).SerializeToString(), {"x": x}, repeats)
    source, destination = _on_gpu(x), _on_gpu(x)
    return chain, median_seconds(lambda: ort.copy_tensors([source], [destination]), repeats)


def torch_minilm_seconds(feeds: Mapping[str, Array], repeats: int, device: str = "cuda") -> float:
    """Eager float32 PyTorch on MiniLM's architecture. The weights are random: only time counts."""
    import torch
    from transformers import BertConfig, BertModel

    config = BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    model = BertModel(config, add_pooling_layer=False).eval().to(device)
    tensors = {name: torch.from_numpy(array).to(device) for name, array in feeds.items()}

    def run() -> None:
        model(**tensors)
        getattr(torch, device).synchronize()

    with torch.inference_mode():
        return median_seconds(run, repeats)
