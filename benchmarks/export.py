"""Export one PyTorch model to ONNX: `python benchmarks/export.py NAME OUTPUT`.

Needs the `export` extra. `RECIPES` go through `torch.export` with fixed sizes, at opset 20.
`TRACED` go through the TorchScript exporter, which wrote most models in use, at opset 17.
"""

import os
import sys
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

Recipe = tuple[Any, dict[str, torch.Tensor]]


class FirstOutput(nn.Module):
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
        if isinstance(layer, nn.BatchNorm2d):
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


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128)) -> None:
        super().__init__()
        self.down = nn.ModuleList(self.block(a, b) for a, b in pairwise((3, *widths)))
        self.up = nn.ModuleList(self.block(a + b, b) for a, b in pairwise(widths[::-1]))
        self.head = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def block(inputs: int, width: int) -> nn.Module:
        layers = []
        for channels in (inputs, width):
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.GroupNorm(4, width), nn.SiLU()]
        return nn.Sequential(*layers)

    def forward(self, x: torch.Tensor) -> Any:
        skips: list[torch.Tensor] = []
        for block in self.down:
            skips.append(block(nn.functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for block in self.up:
            larger = nn.functional.interpolate(x, scale_factor=2, mode="bilinear")
            x = block(torch.cat([larger, skips.pop()], 1))
        return self.head(x)


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(10000, 128)
        self.lstm = nn.LSTM(128, 256, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(512, 17)

    def forward(self, x: torch.Tensor) -> Any:
        return self.head(self.lstm(self.embedding(x))[0])


def wav2vec2() -> nn.Module:
    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    return FirstOutput(model, ["input_values"])


def swin() -> nn.Module:
    return FirstOutput(transformers.SwinModel(transformers.SwinConfig()), ["pixel_values"])


def resnet50() -> nn.Module:
    return FirstOutput(classifier("microsoft/resnet-50")[0], ["pixel_values"])


def reranker() -> nn.Module:
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    return FirstOutput(model, list(PADDED))


# The sample has padding, or the trace could leave the mask out.
PADDED = dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], torch.ones(2, 8).tril())
# A model, samples of its inputs, and the axes that stay free in each.
TRACED: dict[str, tuple[Callable[[], nn.Module], dict[str, torch.Tensor], dict[int, str]]] = {
    "unet": (UNet, {"x": torch.zeros(1, 3, 256, 256)}, {0: "n", 2: "h", 3: "w"}),
    "lstm-tagger": (Tagger, {"x": torch.zeros(4, 60).long()}, {0: "n", 1: "t"}),
    "wav2vec2": (wav2vec2, {"x": torch.zeros(1, 48000)}, {0: "n", 1: "t"}),
    "swin": (swin, {"x": torch.zeros(1, 3, 224, 224)}, {0: "n"}),
    "resnet50-free": (resnet50, {"x": torch.zeros(1, 3, 224, 224)}, {0: "n"}),
    "reranker": (reranker, {name: x.long() for name, x in PADDED.items()}, {0: "n", 1: "t"}),
}


def trace(name: str, output: Path) -> None:
    build, samples, axes = TRACED[name]
    torch.onnx.export(
        build().eval(),
        tuple(samples.values()),
        output,
        input_names=list(samples),
        dynamic_axes=dict.fromkeys(samples, axes),
        dynamo=False,
        opset_version=17,
    )


def export(name: str, output: Path) -> None:
    model, inputs = RECIPES[name]()
    torch.onnx.export(
        FirstOutput(model, list(inputs)).eval(),
        tuple(inputs.values()),
        output,
        input_names=list(inputs),
        dynamo=True,
        opset_version=20,
        external_data=False,
    )


def main(name: str, output: Path) -> None:
    torch.manual_seed(0)
    partial = output.with_suffix(f".{os.getpid()}.partial")
    (trace if name in TRACED else export)(name, partial)
    os.replace(partial, output)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
