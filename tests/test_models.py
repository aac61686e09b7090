"""Real models, whole, against ORT."""

import numpy as np
import onnxruntime as ort
import pytest

from benchmarks import workloads
from benchmarks.sources import exported_decoder
from benchmarks.workloads.models import minilm, minilm_feeds
from nxrt.dtypes import DType
from nxrt.target import host
from nxrt.tools.bench.accuracy import relative_error
from tests.support import nxrt_session, on_ort, recorded_plans, session_options

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "name", ["resnet50", "mobilenetv2", "vit", "distilgpt2", "whisper", "convnext", "llama"]
)
def test_a_model_is_claimed_whole_and_agrees_with_ort(name):
    workload = workloads.get(name)
    path, feeds = workload.model(), workload.feeds()
    results = nxrt_session(path, optimize=True).run(None, feeds)
    assert relative_error(results, on_ort(path, feeds)) < 1e-4
    divided = nxrt_session(path, optimize=True, cores=24)
    np.testing.assert_array_equal(divided.run(None, feeds), results)


@pytest.mark.parametrize("name", ["minilm-1x128", "resnet50", "vit"])
def test_bfloat16_precision_stays_near_float32(name):
    workload = workloads.get(name)
    path, feeds = workload.model(), workload.feeds()
    results = nxrt_session(path, optimize=True, precision="bf16").run(None, feeds)
    error = relative_error(results, on_ort(path, feeds))
    assert 1e-4 < error < 2e-2 if DType.bfloat16 in host().dot_types else error < 1e-4


def test_minilm_is_planned_once_for_every_shape_and_repeats_itself():
    with recorded_plans() as plans:
        session = nxrt_session(minilm(), optimize=True)
        for batch, length in [(1, 1), (1, 16), (3, 77), (8, 128)]:
            feeds = minilm_feeds(batch, length)
            feeds["attention_mask"][-1, length // 2 + 1 :] = 0
            [actual] = session.run(None, feeds)
            assert relative_error([actual], on_ort(minilm(), feeds)) < 1e-5
            np.testing.assert_array_equal(session.run(None, feeds)[0], actual)
    assert len(plans) == 1


def test_similar_sentences_have_the_nearest_embeddings():
    from examples import sentence_embeddings  # Needs the `hub` extra.

    embeddings = sentence_embeddings.Embedder()(sentence_embeddings.SENTENCES)
    similarities = embeddings @ embeddings.T - np.eye(4)
    assert list(similarities.argmax(1)) == [1, 0, 3, 2]


@pytest.mark.parametrize("weights", ["float32", "int4"])
def test_a_decoder_generates_on_one_plan(weights):
    from examples import generate_text

    path, tokenizer = exported_decoder(weights), generate_text.load_tokenizer()
    prompt = generate_text.prompt_for("What is the capital of France?", tokenizer)
    with recorded_plans() as plans:
        tokens = list(generate_text.generate(nxrt_session(path, optimize=True), prompt, 24))
    assert len(plans) == 1
    assert "Paris" in tokenizer.decode(tokens)
    if weights == "float32":
        rival = ort.InferenceSession(path, session_options(), providers=["CPUExecutionProvider"])
        assert tokens == list(generate_text.generate(rival, prompt, 24))
