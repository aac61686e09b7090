"""Export one transformers model to ONNX: `python benchmarks/export.py NAME OUTPUT`.

Needs the `export` extra. Images are 224 x 224 at batch 1; the opset is 20.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

Recipe = tuple[Any, dict[str, torch.Tensor]]


class FirstOutput(torch.nn.Module):
    """Gives a transformers model positional inputs and one plain output."""

    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def image() -> dict[str, torch.Tensor]:
    return {"pixel_values": torch.randn(1, 3, 224, 224)}


def tokens(length: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(0, 1000, (1, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def classifier(name: str) -> Recipe:
    return transformers.AutoModelForImageClassification.from_pretrained(name), image()


def mobilenet() -> Recipe:
    model = transformers.MobileNetV2ForImageClassification(transformers.MobileNetV2Config())
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
    # Random weights need measured BatchNorm statistics, or the activations fade to zero.
    model.train()
    with torch.no_grad():
        for _ in range(4):
            model(torch.randn(4, 3, 224, 224))
    return model, image()


def convnext() -> Recipe:
    config = transformers.ConvNextConfig(layer_scale_init_value=0.5)
    return transformers.ConvNextForImageClassification(config), image()


def distilgpt2() -> Recipe:
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model.config.use_cache = False
    return model, tokens(64)


def llama() -> Recipe:
    config = transformers.LlamaConfig(
        vocab_size=8192,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=6,
        num_attention_heads=9,
        num_key_value_heads=3,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config), tokens(128)


def whisper() -> Recipe:
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny")
    model.config.use_cache = False
    return model, {
        "input_features": torch.randn(1, 80, 3000),
        "decoder_input_ids": torch.randint(0, 1000, (1, 16)),
    }


RECIPES: dict[str, Callable[[], Recipe]] = {
    "resnet50": lambda: classifier("microsoft/resnet-50"),
    "vit": lambda: classifier("google/vit-base-patch16-224"),
    "mobilenetv2": mobilenet,
    "distilgpt2": distilgpt2,
    "convnext": convnext,
    "llama": llama,
    "whisper": whisper,
}


def export(name: str, output: Path) -> None:
    torch.manual_seed(0)
    model, inputs = RECIPES[name]()
    partial = output.with_suffix(f".{os.getpid()}.partial")
    torch.onnx.export(
        FirstOutput(model, list(inputs)).eval(),
        tuple(inputs.values()),
        partial,
        input_names=list(inputs),
        dynamo=True,
        opset_version=20,
        external_data=False,
    )
    os.replace(partial, output)


if __name__ == "__main__":
    export(sys.argv[1], Path(sys.argv[2]))
