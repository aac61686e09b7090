"""Exports a small chat model with a KV cache, in float32 and in int4.

    python examples/export_decoder.py FOLDER

Needs the `export` extra, in an environment without the `hub` extra, whose tokenizers is too new for
transformers. It downloads 270 MB and writes `float32.onnx` and `int4.onnx`.
"""

import logging
import os
import sys
from pathlib import Path

import torch
import transformers
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Step(torch.nn.Module):
    """Takes new tokens and the cache so far. Gives the next token's logits and the longer cache."""

    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            REPOSITORY, dtype=torch.float32
        )

    def forward(self, ids: torch.Tensor, past: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
        logits = self.model(ids, past_key_values=cache, logits_to_keep=1).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def export_float32(path: Path) -> None:
    step = Step().eval()
    config = step.model.config
    names = [f"{i}.{part}" for i in range(config.num_hidden_layers) for part in ("key", "value")]
    past = [torch.zeros(1, config.num_key_value_heads, 5, config.head_dim) for _ in names]
    torch.onnx.export(
        step,
        (torch.ones(1, 7, dtype=torch.int64), past),
        path,
        input_names=["input_ids", *(f"past.{name}" for name in names)],
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_shapes=({1: "new"}, [{2: "past"} for _ in names]),
        opset_version=20,
        external_data=False,
    )


def quantize(source: Path, path: Path) -> None:
    quantizer = MatMulNBitsQuantizer(str(source), block_size=32, accuracy_level=4)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def main() -> None:
    logging.disable(logging.INFO)
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f"partial-{os.getpid()}.onnx"
    export_float32(partial)
    os.replace(partial, folder / "float32.onnx")
    quantize(folder / "float32.onnx", partial)
    os.replace(partial, folder / "int4.onnx")


if __name__ == "__main__":
    main()
