"""Every way to write a compiled model, and what loading one gives."""

import os
from unittest import mock

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import nxrt
from nxrt.epcontext import export, writer
from tests import support
from tests.epcontext import models
from tests.epcontext.models import DENSE, MIXED, WEIGHTS, assert_computes, load, options_for_nxrt
from tests.platforms.files import is_mapped
from tests.support import parse, random


@pytest.fixture
def source(tmp_path):
    onnx.save(MIXED, tmp_path / "source.onnx")
    return tmp_path / "source.onnx"


def files_in(folder):
    return sorted(os.listdir(folder))


@pytest.mark.parametrize("embed", [False, True])
def test_a_new_process_needs_no_compiler_for_any_shape(tmp_path, embed):
    folder = tmp_path / "modèles 模型 100%"
    folder.mkdir()
    written = nxrt.compile(MIXED, folder / "é 型%s.onnx", embed=embed, claim="all")
    assert [path.name for path in written] == ["é 型%s.onnx", "é 型%s_nxrt.bin"][: 2 - embed]
    assert sorted(written) == sorted(folder.iterdir())
    moved = folder.rename(tmp_path / "déplacé")
    feeds = models.feeds_for(MIXED, 19)
    outputs, modules = models.run_elsewhere(moved / "é 型%s.onnx", feeds, tmp_path)
    support.assert_close(outputs, support.on_ort(MIXED, feeds))
    assert not modules & {"nxrt.jit.workers", "numba", "onnx", "nxrt.ops", "nxrt.primitives"}


@pytest.mark.parametrize("embed", [False, True])
def test_each_node_and_weight_is_written_once(tmp_path, embed):
    written = nxrt.compile(MIXED, tmp_path / "out.onnx", embed=embed, claim="all")
    model = onnx.load(written[0])
    assert [node.op_type for node in model.graph.node] == ["EPContext", "NonZero", "EPContext"]
    assert not model.graph.initializer
    content = b"".join(path.read_bytes() for path in written)
    assert content.count(WEIGHTS[50, :2].tobytes()) == 1
    assert content.count(b'"Squeeze"') == 1
    assert_computes(load(written[0]), MIXED)


@pytest.mark.parametrize(
    "text",
    [
        "doubled = Add(weights, weights) y = MatMul(x, doubled)",
        "p = MatMul(x, weights) t = Transpose(weights) q = MatMul(p, t) y = MatMul(q, weights)",
    ],
)
def test_a_weight_that_is_folded_or_packed_twice_is_derived_at_load(tmp_path, text):
    model = parse(f"g (float[N, 96] x) => (float[N, 70] y) {{ {text} }}", weights=WEIGHTS)
    compiler = ort.ModelCompiler(options_for_nxrt(), model.SerializeToString(), True)
    (tmp_path / "out.onnx").write_bytes(content := compiler.compile_to_bytes())
    assert content.count(WEIGHTS[50, 3].tobytes()) == 1
    assert content.count((2 * WEIGHTS[50, 3]).tobytes()) == 0
    feeds = models.feeds_for(model, 7)
    outputs, modules = models.run_elsewhere(tmp_path / "out.onnx", feeds, tmp_path)
    support.assert_close(outputs, support.on_ort(model, feeds))
    assert not modules & {"nxrt.jit.workers", "numba"}


def test_a_lossy_packing_is_made_at_load(tmp_path):
    weights = random(64, 64, 3, 3)
    model = parse(
        "g (float[1, 64, 48, 48] x) => (float[1, 64, 46, 46] y) { y = Conv(x, w) }", w=weights
    )
    with support.recorded_plans() as plans:
        compiled = models.embedded(model, tmp_path)
    assert "winograd" in str([launch.closure.kernel.name for wave in plans[0] for launch in wave])
    assert compiled.ByteSize() < weights.nbytes * 2
    feeds = {"x": random(1, 64, 48, 48)}
    with support.recorded_plans() as plans:
        support.assert_close(load(compiled).run(None, feeds), support.on_ort(model, feeds), 1e-4)
    assert not plans


@pytest.mark.parametrize("embed", [False, True])
def test_model_compiler_writes_to_a_file_to_bytes_and_to_a_stream(source, embed):
    def compiler():
        return ort.ModelCompiler(options_for_nxrt(claim="all"), source, embed)

    pieces = []
    compiler().compile_to_stream(pieces.append)
    for content in (b"".join(pieces), compiler().compile_to_bytes()):
        assert_computes(load(content), MIXED)
    assert files_in(source.parent) == ["source.onnx"]
    compiler().compile_to_file(str(source.with_name("out.onnx")))
    assert ("out_nxrt.bin" in files_in(source.parent)) != embed
    assert_computes(load(source.with_name("out.onnx")), MIXED)


@pytest.mark.parametrize(
    ("config", "written"),
    [
        ({}, ["source_ctx.onnx", "source_ctx_nxrt.bin"]),
        ({"ep.context_embed_mode": "1"}, ["source_ctx.onnx"]),
        ({"ep.context_file_path": "out.onnx"}, ["out.onnx", "out_nxrt.bin"]),
    ],
)
def test_a_session_writes_its_model_and_still_runs(source, monkeypatch, config, written):
    monkeypatch.chdir(source.parent)
    config = config | {"ep.context_enable": "1", "ep.context_node_name_prefix": "first_"}
    session = ort.InferenceSession(source, options_for_nxrt(config, claim="all"), enable_fallback=0)
    assert_computes(session, MIXED)
    assert files_in(".") == sorted(["source.onnx", *written])
    for node in models.contexts(onnx.load(written[0])):
        assert models.attribute(node, "partition_name").s.startswith(b"first_")
    assert_computes(load(written[0]), MIXED)


def test_external_initializers_come_in_and_go_out(tmp_path):
    model = parse(
        """g (float[N, 96] x) => (float[N, 4000] y) {
            hidden = MatMul(x, weights)
            y = Gemm(hidden, large)
        }""",
        weights=WEIGHTS,
        large=random(70, 4000),
    )
    (inputs := tmp_path / "in").mkdir()
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, inputs / "m.onnx", save_as_external_data=True, location="m.data")
    written = nxrt.compile(inputs / "m.onnx", tmp_path / "out.onnx", exclude_ops=["Gemm"])
    assert [path.name for path in written] == ["out.onnx", "out_nxrt.bin", "out_ort.bin"]
    inputs.rename(tmp_path / "gone")
    assert_computes(load(written[0]), model)


def test_outputs_and_inputs_keep_their_meaning_when_ort_reorders_them(tmp_path):
    model = parse(
        """g (float[N] a, float[N] b) => (float[N] y, float[N] sum, float[N] product) {
            early = Softsign(a)
            difference = Sub(b, early)
            product = Mul(a, b)
            quotient = Div(b, a)
            sum = Add(a, b)
            first = Softsign(quotient)
            y = PRelu(first, difference)
        }"""
    )
    compiled = models.embedded(model, tmp_path, exclude_ops=["Softsign", "PRelu"], claim="all")
    feeds = {"a": random(9), "b": random(9, seed=1)}
    expected = support.on_ort(model, feeds)
    support.assert_close(load(compiled).run(None, feeds), expected)
    # ORT lists a fused node's graph outputs first, drops unused ones, and merges equal inputs.
    compiled.graph.value_info.append(compiled.graph.output.pop())
    support.assert_close(load(compiled).run(None, feeds), expected[:2])
    for node in models.contexts(compiled):
        node.input[:] = ["a" if name == "b" else name for name in node.input]
    same = {"a": feeds["a"], "b": feeds["a"]}
    support.assert_close(load(compiled).run(None, feeds), support.on_ort(model, same)[:2])


def test_an_input_that_ort_folds_at_load_is_still_fed():
    model = parse(
        "g (float[N] x) => (float[N] y) { c = Softsign(k) y = Sub(c, x) }", k=random(1)
    ).SerializeToString()
    options = options_for_nxrt(exclude_ops="Softsign", claim="all")
    compiled = ort.ModelCompiler(options, model, True).compile_to_bytes()
    feeds = {"x": random(6)}
    support.assert_close(load(compiled).run(None, feeds), support.on_ort(model, feeds))


def test_a_new_variant_is_built_from_the_stored_source(tmp_path):
    model = parse(
        """g (float[N, 96] x, int64[1] axes) => (float[A, B] y) {
            product = MatMul(x, weights)
            y = ReduceSum(product, axes)
        }""",
        weights=WEIGHTS,
    )
    session = load(models.embedded(model, tmp_path, strict=True))
    for axis in (0, 1):
        feeds = {"x": random(4, 96), "axes": np.array([axis])}
        support.assert_close(session.run(None, feeds), support.on_ort(model, feeds))


def test_an_error_still_names_the_source_node(tmp_path):
    model = parse("g (int64[N] i) => (float[N, 70] y) { y = Gather(weights, i) }", weights=WEIGHTS)
    session = load(models.embedded(model, tmp_path))
    with pytest.raises(Exception, match="Gather node 'gather0'"):
        session.run(None, {"i": np.array([96])})
    support.assert_close(session.run(None, {"i": np.array([95])}), [WEIGHTS[95:]])


BRANCHES = parse(
    """g (bool c, float[N, 96] x) => (float[N, 70] y) {
        y = If(c) <
            then_branch = t () => (float[N, 70] a) { a = MatMul(x, weights) },
            else_branch = e () => (float[N, 70] b) {
                k = Constant <value = float[1] {2.5}> ()
                p = MatMul(x, weights)
                b = Add(p, k)
            }
        >
    }""",
    weights=WEIGHTS,
)


@pytest.mark.skipif(support.ORT_RELEASE < 27, reason="this ORT hands over no outer values")
@pytest.mark.parametrize("stored_code", ["use", "ignore"])
def test_control_flow_is_stored_with_its_bodies(tmp_path, stored_code):
    compiled = models.embedded(BRANCHES, tmp_path, strict=True)
    assert [node.op_type for node in compiled.graph.node] == ["EPContext"]
    session = load(compiled, stored_code=stored_code)
    for choice in (True, False):
        feeds = {"c": np.array(choice), "x": random(3, 96)}
        support.assert_close(session.run(None, feeds), support.on_ort(BRANCHES, feeds))


def test_the_body_of_a_node_that_ort_runs_is_left_whole(tmp_path):
    model = parse(
        """g (bool c, float[N] x) => (float[N] y) {
            m = Add(x, x)
            n = Neg(m)
            y = If(c) <
                then_branch = t () => (float[N] a) { a = Add(n, x) },
                else_branch = e () => (float[N] b) { b = Mul(n, x) }
            >
        }"""
    )
    [path] = nxrt.compile(model, tmp_path / "m.onnx", embed=True, exclude_ops=["If"], claim="all")
    feeds = {"c": np.array(False), "x": random(5)}
    outputs, modules = models.run_elsewhere(path, feeds, tmp_path)
    support.assert_close(outputs, support.on_ort(model, feeds))
    assert not modules & {"nxrt.jit.workers", "numba"}


def with_model_compiler(model, path, **options):
    compiler = ort.ModelCompiler(options_for_nxrt(**options), model.SerializeToString())
    compiler.compile_to_file(str(path))


@pytest.mark.parametrize("compile_again", [nxrt.compile, with_model_compiler])
def test_a_side_file_is_mapped_and_survives_being_replaced(tmp_path, compile_again):
    path, side_file = nxrt.compile(DENSE, tmp_path / "out.onnx")
    session = load(path)
    assert is_mapped(side_file)
    compile_again(MIXED, path, claim="all")
    assert_computes(session, DENSE)
    assert_computes(load(path), MIXED)
    del session
    assert not is_mapped(side_file)
    assert files_in(tmp_path) == ["out.onnx", "out_nxrt.bin"]


def test_a_model_in_memory_finds_its_side_file_through_the_config(tmp_path):
    path, _ = nxrt.compile(DENSE, tmp_path / "out.onnx")
    with pytest.raises(Exception, match=r"loaded from memory.*ep\.context_file_path"):
        load(path.read_bytes())
    assert_computes(load(path.read_bytes(), {"ep.context_file_path": str(path)}), DENSE)


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_compile_leaves_the_older_output_alone(source, error):
    written = nxrt.compile(DENSE, source.with_name("out.onnx"))
    before = {path: path.read_bytes() for path in source.parent.iterdir()}
    compiler = ort.ModelCompiler(options_for_nxrt(claim="all"), source)
    expected = (Exception, "No space left") if isinstance(error, OSError) else (type(error), None)
    for attempt in (
        lambda: nxrt.compile(source, written[0], claim="all"),
        lambda: compiler.compile_to_file(str(written[0])),
    ):
        with (
            mock.patch.object(writer.ModelWriter, "finish", side_effect=error),
            pytest.raises(expected[0], match=expected[1]),
        ):
            attempt()
        assert {path: path.read_bytes() for path in source.parent.iterdir()} == before


def test_a_failure_in_ort_after_our_part_leaves_nothing(tmp_path):
    """An EPContext node may not take float8, which ORT finds out only as it builds the model."""
    model = parse("g (float8e4m3fn[N] x) => (float[N] y) { y = Cast <to = 1> (x) }")
    compiler = ort.ModelCompiler(options_for_nxrt(), model.SerializeToString())
    with pytest.raises(Exception, match="float8"):
        compiler.compile_to_file(str(tmp_path / "out.onnx"))
    assert not files_in(tmp_path)


def test_bad_requests_get_clear_errors(source):
    output = source.with_name("out.onnx")
    for arguments, options, message in [
        ((source, output), {"strict": True}, "NonZero node"),
        ((source, output), {"include_ops": ["Conv"]}, "not in the option include_ops"),
        ((source, output), {"cpu": "pentium"}, "unknown CPU level 'pentium'.*x86-64-v3"),
        ((source, output), {"speed": 11}, "unknown provider option"),
        ((source, source), {}, "is the model to compile"),
        ((source, source.parent), {}, "is a folder"),
        ((source, output / "below.onnx"), {}, "does not exist"),
    ]:
        with pytest.raises(Exception, match=message):
            nxrt.compile(*arguments, **options)
    with mock.patch.object(export, "MAX_EMBEDDED_BYTES", 1000):  # noqa: SIM117
        with pytest.raises(Exception, match="too many to embed"):
            nxrt.compile(DENSE, output, embed=True)
    assert files_in(source.parent) == ["source.onnx"]


@pytest.mark.slow
def test_a_side_file_may_pass_two_gigabytes(tmp_path):
    rows, columns = 2**21 + 8, 256
    table = np.memmap(tmp_path / "table", np.float32, "w+", shape=(rows, columns))
    table[-1] = random(columns)
    table.flush()
    model = parse(f"g (int64[N] i) => (float[N, {columns}] y) {{ y = Gather(table, i) }}")
    tensor = model.graph.initializer.add(name="table", data_type=1, dims=table.shape)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="table")
    (tmp_path / "source.onnx").write_bytes(model.SerializeToString())
    path, side_file = nxrt.compile(tmp_path / "source.onnx", tmp_path / "out.onnx")
    try:
        assert side_file.stat().st_size > 2**31
        [found] = load(path).run(None, {"i": np.array([rows - 1, 0])})
        np.testing.assert_array_equal(found, [random(columns), np.zeros(columns)])
    finally:
        side_file.unlink()
