"""Answers a question with a small chat model on nxrt, and times it beside ORT's CPU provider.

    python examples/export_decoder.py models
    python examples/generate_text.py models/int4.onnx "Why is the sky blue?"

Needs the `hub` extra.
"""

import argparse
import time
from collections.abc import Iterator

import numpy as np
import onnxruntime as ort
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import nxrt

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
END_OF_TURN = 2


def load_tokenizer() -> Tokenizer:
    return Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()


def prompt_for(question: str, tokenizer: Tokenizer) -> list[int]:
    chat = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    return list(tokenizer.encode(chat).ids)


def generate(session: ort.InferenceSession, prompt: list[int], limit: int) -> Iterator[int]:
    """The likeliest token, again and again. Each run's cache feeds the next."""
    caches = session.get_inputs()[1:]
    past = [np.zeros((1, cache.shape[1], 0, cache.shape[3]), np.float32) for cache in caches]
    tokens = prompt
    for _ in range(limit):
        feeds = {cache.name: values for cache, values in zip(caches, past, strict=True)}
        logits, *past = session.run(None, {"input_ids": np.array([tokens], np.int64), **feeds})
        tokens = [int(logits[0, -1].argmax())]
        yield tokens[0]
        if tokens[0] == END_OF_TURN:
            return


def answer(name: str, session: ort.InferenceSession, question: str, limit: int) -> None:
    tokenizer = load_tokenizer()
    prompt = prompt_for(question, tokenizer)
    tokens, times = [], [time.perf_counter()]
    for token in generate(session, prompt, limit):
        tokens.append(token)
        times.append(time.perf_counter())
    first, *rest = np.diff(times)
    pace = f", then {1 / np.median(rest):.0f} tokens a second" if rest else ""
    print(f"{name}: {len(prompt)} tokens read in {first * 1e3:.0f} ms{pace}")
    print(tokenizer.decode(tokens), end="\n\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a file that export_decoder.py wrote")
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error("--tokens must be at least 1")
    task = arguments.question, arguments.tokens
    # With strict=True, nxrt runs every node or the session fails to load.
    answer("nxrt", nxrt.session(arguments.model, strict=True), *task)
    answer("ORT", ort.InferenceSession(arguments.model, providers=["CPUExecutionProvider"]), *task)


if __name__ == "__main__":
    main()
