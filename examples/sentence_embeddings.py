"""Compares sentences by their MiniLM embeddings, computed on nxrt.

    python examples/sentence_embeddings.py ["A sentence" "Another one" ...]

Needs the `hub` extra. The first run downloads a 90 MB model.
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

import nxrt

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
SENTENCES = [
    "A man is playing the guitar.",
    "Someone strums a musical instrument.",
    "The compiler fuses neighbouring loops.",
    "Adjacent loops are merged during compilation.",
]


class Embedder:
    def __init__(self) -> None:
        tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
        tokenizer.padding = Padding()  # to the longest sentence of the batch
        tokenizer.truncation = Truncation(max_length=MAX_TOKENS)
        self.tokenizer = tokenizer.compile()
        # With strict=True, nxrt runs every node or the session fails to load.
        self.session = nxrt.session(hf_hub_download(REPOSITORY, "onnx/model.onnx"), strict=True)

    def __call__(self, sentences: list[str]) -> np.ndarray:
        """One unit vector for each sentence: the mean of its tokens' states."""
        encodings = self.tokenizer.encode_batch(sentences)
        mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
        feeds = {
            "input_ids": np.array([encoding.ids for encoding in encodings], np.int64),
            "token_type_ids": np.array([encoding.type_ids for encoding in encodings], np.int64),
            "attention_mask": mask,
        }
        (states,) = self.session.run(["last_hidden_state"], feeds)
        means = states.mean(axis=1, where=mask[:, :, None] == 1)
        return means / np.linalg.norm(means, axis=1, keepdims=True)


def main() -> None:
    sentences = sys.argv[1:] or SENTENCES
    embeddings = Embedder()(sentences)
    print("Cosine similarities:")
    for sentence, similarities in zip(sentences, embeddings @ embeddings.T, strict=True):
        print(*(f"{similarity:5.2f}" for similarity in similarities), " ", sentence)


if __name__ == "__main__":
    main()
