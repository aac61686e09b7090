"""`tiny_decoders.py FOLDER NAME` builds a random decoder with onnxruntime-genai's builder.

It saves the logits on ORT and on nxrt, for a prompt and some steps, in `logits.npz`.
"""

import os
import runpy
import sys
from pathlib import Path

import numpy as np

WORDS, WINDOW, PROMPT, STEPS = 128, 8, 37, 40
SIZES = {
    "vocab_size": WORDS, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16,
    "max_position_embeddings": 256, "initializer_range": 0.1,
    "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0,
}  # fmt: skip
_LOCAL = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
DECODERS = {
    "gemma2-fp32": _LOCAL | _CAPS,
    "qwen3-int4": {},
    "gpt_oss-int4": _LOCAL | _EXPERTS,
}


def add_mxfp4_experts(path):
    """The builder quantizes gpt-oss's experts only from the form in which they were published."""
    from safetensors.numpy import load_file, save_file

    tensors, random = load_file(path), np.random.default_rng(0)
    for name in [x for x in tensors if ".experts." in x and x.endswith("_proj")]:
        experts, depth, columns = tensors[name].shape
        blocks = experts, columns, depth // 32
        tensors[f"{name}_blocks"] = random.integers(0, 256, (*blocks, 16), np.uint8)
        tensors[f"{name}_scales"] = random.integers(120, 123, blocks, np.uint8)
    save_file(tensors, path, {"format": "pt"})


def build(name, folder):
    import tokenizers
    import torch
    import transformers

    kind, precision = name.split("-")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | DECODERS[name])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "source")
    if name == "gpt_oss-int4":
        add_mxfp4_experts(folder / "source/model.safetensors")
    words = tokenizers.models.WordLevel({str(n): n for n in range(WORDS)}, unk_token="0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(folder / "source")
    places = "-i", folder / "source", "-o", folder, "-c", folder / "cache"
    options = "-p", precision, "-e", "cpu", "--extra_options", "hf_token=false"
    sys.argv[1:] = map(str, (*places, *options))
    runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")


def logits(folder):
    import onnxruntime_genai as og

    model = og.Model(str(folder))
    parameters = og.GeneratorParams(model)
    parameters.set_search_options(max_length=PROMPT + STEPS + 1)
    generator, results = og.Generator(model, parameters), []
    tokens = np.random.default_rng(0).integers(3, WORDS, PROMPT + STEPS, np.int32)
    for piece in np.split(tokens, range(PROMPT, len(tokens))):
        generator.append_tokens(piece)
        results.append(generator.get_logits().ravel())
    return np.array(results)


def compare(folder):
    import nxrt
    from nxrt.activation.settings import VARIABLE, Settings

    theirs = logits(folder)
    (report := folder / "report.json").write_text("")
    os.environ[VARIABLE] = Settings(report=str(report)).to_json()
    nxrt.enable()
    np.savez(folder / "logits.npz", ort=theirs, nxrt=logits(folder))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    build(sys.argv[2], folder)
    compare(folder)
