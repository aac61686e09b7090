"""One small program for each package. None of them knows of nxrt. Needs the `packages` extra.

    python -m benchmarks.packages.programs NAME ANSWER.json

A program loads its models, and gives a function that does one task and returns the answer.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.sources import cached, from_hub, genai_model

Task = Callable[[], Any]

MINILM = "Xenova/all-MiniLM-L6-v2"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCES = [
    "The quick brown fox jumps over the lazy dog.",
    "Rain is expected in the north by Friday evening.",
    "Please send the invoice before the end of the month.",
    "A small boat drifted past the old stone bridge.",
    "She planted tomatoes and beans along the fence.",
    "The train to the coast leaves at half past nine.",
]
TEXTS = [" ".join((SENTENCES * 2)[n % 6 :][: 1 + n % 5]) for n in range(32)]


def fastembed(parallel: int | None = None) -> Task:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType
    from huggingface_hub.constants import HF_HUB_CACHE

    TextEmbedding.add_custom_model(MINILM, PoolingType.MEAN, True, ModelSource(hf=MINILM), dim=384)
    model = TextEmbedding(MINILM, cache_dir=HF_HUB_CACHE)
    return lambda: np.array(list(model.embed(TEXTS, batch_size=8, parallel=parallel))).tolist()


def fastembed_parallel() -> Task:
    return fastembed(parallel=2)


def sentence_transformers() -> Task:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(
        MINILM, device="cpu", backend="onnx", model_kwargs={"file_name": "onnx/model.onnx"}
    )
    return lambda: model.encode(TEXTS, batch_size=8).tolist()


def magika() -> Task:
    from magika import Magika

    root, model = Path(__file__).parents[2], Magika()
    names = "README.md", "Makefile", "pyproject.toml", "LICENSE", "docs/images/explain.png"
    paths = [root / name for name in (*names, "nxrt/graph.py", "nxrt/include/nxrt_plugin.h")]
    return lambda: [[str(x.output.label), x.score] for x in model.identify_paths(paths)]


def rapidocr() -> Task:
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr_onnxruntime import RapidOCR

    page, model = Image.new("RGB", (900, 736), "white"), RapidOCR()
    for row, line in enumerate(SENTENCES):
        ImageDraw.Draw(page).text((40, 60 + 100 * row), line, "black", ImageFont.load_default(32))
    return lambda: [[text, score] for _, text, score in model(np.asarray(page))[0]]


def piper() -> Task:
    from piper import PiperVoice, SynthesisConfig

    paths = (from_hub("rhasspy/piper-voices", name) for name in (VOICE, f"{VOICE}.json"))
    voice, text = PiperVoice.load(*paths), " ".join(SENTENCES[:2])
    # Without its noise, the voice gives the same samples each time.
    config = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return lambda: [chunk.audio_float_array.tolist() for chunk in voice.synthesize(text, config)]


def speech() -> Path:
    """Two sentences from Piper between seconds of silence, at 16 kHz."""

    def write(path: Path) -> None:
        first, second = piper()()
        samples = np.concatenate([silence := np.zeros(22050), first, silence, second, silence])
        times = np.arange(0, len(samples), 22050 / 16000)
        np.save(path, np.interp(times, np.arange(len(samples)), samples).astype(np.float32))

    return cached("speech", write, ".npy")


def silero_vad() -> Task:
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    audio, model = torch.from_numpy(np.load(speech())), load_silero_vad(onnx=True)
    return lambda: get_speech_timestamps(audio, model)


def genai() -> Task:
    import onnxruntime_genai as og

    model = og.Model(og.Config(str(genai_model())))
    question = f"{' '.join(SENTENCES)} Repeat the first three of those sentences."
    chat = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    prompt = og.Tokenizer(model).encode(chat)

    def generate() -> list[int]:
        parameters, length = og.GeneratorParams(model), len(prompt) + 24
        parameters.set_search_options(do_sample=False, min_length=length, max_length=length)
        generator = og.Generator(model, parameters)
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
        return list(generator.get_sequence(0)[len(prompt) :].tolist())

    return generate


PROGRAMS: dict[str, tuple[Callable[[], Task], str]] = {
    "fastembed": (fastembed, "32 texts, MiniLM"),
    "fastembed-parallel": (fastembed_parallel, "the same, starting two workers"),
    "sentence-transformers": (sentence_transformers, "32 texts, MiniLM"),
    "magika": (magika, "7 files"),
    "rapidocr-onnxruntime": (rapidocr, "a page of 6 lines"),
    "piper-tts": (piper, "2 sentences"),
    "silero-vad": (silero_vad, "9 s of sound"),
    "onnxruntime-genai": (genai, "a prompt and 24 tokens, SmolLM2-135M in int4"),
}
"""By name: the program, and what its task is."""


def main(name: str, answer: str) -> None:
    Path(answer).write_text(json.dumps(PROGRAMS[name][0]()()))


if __name__ == "__main__":
    main(*sys.argv[1:])
