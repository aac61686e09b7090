"""Real packages from PyPI, unchanged: nxrt runs their models, and their answers stay the same."""

import json
import os
import textwrap
from pathlib import Path

import numpy as np
import pytest

from benchmarks.packages.programs import SENTENCES
from benchmarks.sources import genai_model
from nxrt.tools.cli import main
from tests.abi.process import ROOT
from tests.activation.support import MODEL, exec_command, report_rows, run

pytestmark = pytest.mark.slow

PYTHON = str(ROOT / os.environ.get("NXRT_PACKAGES_PYTHON", ".venv-packages/bin/python"))
PROGRAM = [PYTHON, "-m", "benchmarks.packages.programs"]


@pytest.fixture(autouse=True)
def installed():
    assert os.path.exists(PYTHON), "run `make .venv-packages/.installed`"


@pytest.fixture
def answers(tmp_path):
    def both_ways(name, models=1, sessions=1, share=100):
        """The answers on nxrt and on ORT, once the report has shown that nxrt ran each model."""
        ours, theirs = tmp_path / "ours.json", tmp_path / "theirs.json"
        run([*PROGRAM, name, theirs])
        flags = "--report", "--capture", tmp_path / "saved", "--"
        errors = run(exec_command(*flags, *PROGRAM, name, ours)).stderr
        print(errors)
        rows = report_rows(errors).values()
        assert [(row[0] >= share, row[2]) for row in rows] == [(True, sessions)] * models
        assert len(list(tmp_path.glob("saved/*/inputs.npz"))) == models
        return json.loads(ours.read_text()), json.loads(theirs.read_text())

    return both_ways


def assert_same_vectors(ours, theirs):
    assert np.shape(ours) == np.shape(theirs) == (32, 384)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5 * np.abs(theirs).max())


def assert_same_labels(ours, theirs):
    """Each is a list of labels with their scores."""
    assert ours == [[label, pytest.approx(score, abs=1e-4)] for label, score in theirs]


def test_fastembed(answers):
    assert_same_vectors(*answers("fastembed"))


def test_fastembed_with_two_workers(answers, tmp_path):
    ours, theirs = answers("fastembed-parallel", sessions=3)
    assert_same_vectors(ours, theirs)

    # With `enable`, the workers inherit nothing through the environment.
    program = """
        import os, sys, nxrt
        from benchmarks.packages.programs import main
        from nxrt.activation.settings import VARIABLE, Settings
        os.environ[VARIABLE] = Settings(report=sys.argv[1]).to_json()
        nxrt.enable()
        del os.environ[VARIABLE]
        main("fastembed-parallel", sys.argv[2])
    """
    (report := tmp_path / "report").touch()
    run([PYTHON, "-c", textwrap.dedent(program), report, tmp_path / "enabled.json"])
    records = map(json.loads, report.read_text().splitlines())
    assert [record["claimed"] == record["nodes"] > 0 for record in records] == [True] * 3
    assert_same_vectors(json.loads((tmp_path / "enabled.json").read_text()), theirs)


def test_sentence_transformers(answers):
    assert_same_vectors(*answers("sentence-transformers"))


def test_magika(answers):
    ours, theirs = answers("magika")
    assert_same_labels(ours, theirs)
    assert {"markdown", "toml", "png", "python"} <= {label for label, _ in ours}


def test_rapidocr(answers):
    ours, theirs = answers("rapidocr-onnxruntime", models=3)
    assert_same_labels(ours, theirs)
    assert [text for text, _ in ours] == SENTENCES


def test_piper(answers):
    ours, theirs = answers("piper-tts", share=80)
    assert len(ours) == 2
    for sound, expected in zip(ours, theirs, strict=True):
        assert len(sound) == len(expected) > 22050
        assert np.linalg.norm(np.subtract(sound, expected)) < 1e-3 * np.linalg.norm(expected)


def test_silero_vad(answers):
    ours, theirs = answers("silero-vad")
    assert (ours, len(ours)) == (theirs, 2)


def test_genai(answers, tmp_path):
    ours, theirs = answers("onnxruntime-genai")
    assert (ours, len(ours)) == (theirs, 24)
    [saved] = (tmp_path / "saved").iterdir()
    assert main(["run", str(saved / "model.onnx"), "-i", str(saved / "inputs.npz")]) == 0


GENAI = """
import sys, numpy as np, nxrt, onnxruntime as ort, onnxruntime_genai as og
from nxrt.ep import sessions
folder, small, order = sys.argv[1:]

def load(source):
    providers = []
    with sessions.intercepted(lambda provider: providers.append(provider) or provider):
        return og.Model(source), any(provider.partitions for provider in providers)

def tokens(source):
    model, is_on_nxrt = load(source)
    generator = og.Generator(model, og.GeneratorParams(model))
    generator.append_tokens(np.int32([504, 2365, 6354]))
    while not generator.is_done():
        generator.generate_next_token()
    return is_on_nxrt, generator.get_sequence(0).tolist()

def run_small():
    session = ort.InferenceSession(small)
    assert session.get_providers()[0] == nxrt.get_ep_name()
    assert session.run(None, {"x": np.float32([1, -2])})[0].tolist() == [0, 2]

def short():
    config = og.Config(folder)
    config.overlay('{"search": {"max_length": 6}}')
    return config

early = short()
with nxrt.enable():
    if order == "python first":
        run_small()
    is_on_nxrt, answer = tokens(config := short())
    assert is_on_nxrt and len(answer) == 6, (is_on_nxrt, answer)
    run_small()
    assert tokens(early) == (False, answer)
    assert load(folder)[1]
with nxrt.enable(cpu="abacus"):
    assert tokens(short()) == (False, answer)
assert tokens(config) == (False, answer)
"""


@pytest.mark.parametrize("order", ["python first", "genai first"])
def test_genai_keeps_its_config_and_shares_a_process_with_pythons_ort(order, tmp_path):
    (small := Path(tmp_path, "small.onnx")).write_bytes(MODEL)
    errors = run([PYTHON, "-c", GENAI, genai_model(), small, order]).stderr
    early, failed = (line for line in errors.splitlines() if line.startswith("nxrt leaves"))
    assert "before nxrt was enabled" in early
    assert "abacus" in failed
