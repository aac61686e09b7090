"""Real models, whole, against ORT."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from benchmarks import workloads
from benchmarks.sources import exported_decoder
from benchmarks.workloads.models import minilm, minilm_feeds
from nxrt.dtypes import DType
from nxrt.target import host
from nxrt.tools.bench.accuracy import relative_error
from tests.support import (
    assert_close,
    kernel_names,
    nxrt_session,
    on_ort,
    recorded_plans,
    session_options,
)

pytestmark = pytest.mark.slow


def assert_rows_close(got, wanted):
    """The elements of a row come from one hidden state, so their terms are alike in size."""
    assert_close([got], [wanted], tolerance=1e-4, terms=wanted.std(-1, keepdims=True))


@pytest.mark.parametrize(
    "name", ["resnet50", "mobilenetv2", "vit", "distilgpt2", "whisper", "convnext", "llama"]
)
def test_a_model_is_claimed_whole_and_agrees_with_ort(name):
    workload = workloads.get(name)
    path, feeds = workload.model(), workload.feeds()
    results = nxrt_session(path, optimize=True).run(None, feeds)
    [wanted] = on_ort(path, feeds)
    assert relative_error(results, [wanted]) < 1e-4
    assert_rows_close(results[0], wanted)
    divided = nxrt_session(path, optimize=True, cores=24)
    np.testing.assert_array_equal(divided.run(None, feeds), results)


@pytest.mark.parametrize("name", ["minilm-1x128", "resnet50", "vit"])
def test_bfloat16_precision_stays_near_float32(name):
    workload = workloads.get(name)
    path, feeds = workload.model(), workload.feeds()
    results = nxrt_session(path, optimize=True, precision="bf16").run(None, feeds)
    error = relative_error(results, on_ort(path, feeds))
    assert 1e-4 < error < 2e-2 if DType.bfloat16 in host().dot_types else error < 1e-4


@pytest.mark.usefixtures("int16_on_any_cpu")
@pytest.mark.parametrize("name", ["minilm-1x128", "resnet50"])
def test_int16_precision_stays_near_float32(name):
    workload = workloads.get(name)
    path, feeds = workload.model(), workload.feeds()
    results = nxrt_session(path, optimize=True, precision="i16").run(None, feeds)
    assert 2e-5 < relative_error(results, on_ort(path, feeds)) < 2e-3


def test_minilm_is_planned_once_for_every_shape_and_repeats_itself():
    with recorded_plans() as plans:
        session = nxrt_session(minilm(), optimize=True)
        for batch, length in [(1, 1), (1, 16), (3, 77), (8, 128)]:
            feeds = minilm_feeds(batch, length)
            feeds["attention_mask"][-1, length // 2 + 1 :] = 0
            [actual] = session.run(None, feeds)
            assert_close([actual], wanted := on_ort(minilm(), feeds))
            assert relative_error([actual], wanted) < 1e-5
            np.testing.assert_array_equal(session.run(None, feeds)[0], actual)
    assert len(plans) == 1


def test_similar_sentences_have_the_nearest_embeddings():
    from examples import sentence_embeddings  # Needs the `hub` extra.

    embeddings = sentence_embeddings.Embedder()(sentence_embeddings.SENTENCES)
    similarities = embeddings @ embeddings.T - np.eye(4)
    assert list(similarities.argmax(1)) == [1, 0, 3, 2]


def rival(model):
    return ort.InferenceSession(model, session_options(), providers=["CPUExecutionProvider"])


def conversation(oracle):
    """The tokens that each run takes while `oracle` answers a question: the prompt, then one."""
    from examples import generate_text  # Needs the `hub` extra.

    tokenizer = generate_text.load_tokenizer()
    prompt = generate_text.prompt_for("What is the capital of France?", tokenizer)
    answer = list(generate_text.generate(oracle, prompt, 24))
    assert "Paris" in tokenizer.decode(answer)
    return [prompt, *([token] for token in answer)]


def logits(session, steps):
    """One row for each step, which reads the cache that the step before it made."""
    caches, rows = session.get_inputs()[1:], []
    past = [np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in caches]
    for tokens in steps:
        feeds = {x.name: values for x, values in zip(caches, past, strict=True)}
        row, *past = session.run(None, feeds | {"input_ids": np.int64([tokens])})
        rows.append(row[0, -1])
    return np.array(rows)


def with_float_activations(path):
    """The model without `accuracy_level`, which lets MatMulNBits round its input to int8."""
    model = onnx.load(path)
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 0
    return model.SerializeToString()


@pytest.mark.parametrize("weights", ["float32", "int4"])
def test_a_decoder_gives_orts_logits_on_one_plan(weights):
    model = with_float_activations(exported_decoder(weights))
    steps = conversation(oracle := rival(model))
    with recorded_plans() as plans:
        ours = logits(nxrt_session(model, optimize=True), steps)
    assert len(plans) == 1
    assert_rows_close(ours, logits(oracle, steps))


def test_int8_activations_move_the_logits_no_further_than_in_ort():
    """Each engine rounds some values the other way, so both are held to the unrounded logits."""
    path = exported_decoder("int4")
    steps = conversation(oracle := rival(with_float_activations(path)))
    with recorded_plans() as plans:
        ours = logits(nxrt_session(path, optimize=True), steps)
    [waves] = plans
    assert "round_runs" in kernel_names(waves)
    exact = logits(oracle, steps)
    our_error, their_error = abs(ours - exact), abs(logits(rival(path), steps) - exact)
    assert our_error.max() < 2 * their_error.max()
    assert our_error.mean() < 1.5 * their_error.mean()
