"""Masked tokens are skipped exactly where no result depends on them."""

import itertools
import re

import numpy as np
import pytest

import nxrt
from nxrt.ep.sessions import intercepted
from nxrt.shape import dim
from nxrt.shape.guards import Symbols
from nxrt.shape.measured import largest, measured
from nxrt.tools import work
from nxrt.tools.recording import _Recorder
from tests.comparison import Expected
from tests.compiler.encoders import LOWEST, WIDTH, WORDS, encoder, feeds, spans
from tests.epcontext import models
from tests.support import (
    assert_close,
    check,
    mixed_session,
    nxrt_session,
    on_ort,
    parse,
    random,
    session_options,
)

slow = pytest.mark.slow
PADDED = spans(20, (0, 20), (0, 3), (0, 11))
SKIPPED = "Padding is skipped."


class Counting:
    """A session that compares each run with ORT's, and gives how many tokens it computed."""

    def __init__(self, model, **options):
        self.model, self._recorder = model, _Recorder()
        with intercepted(self._recorder.wrap):
            self.session = nxrt_session(model, **options)

    def __call__(self, given, oracle=on_ort):
        self._recorder.sizes.clear()
        given = given if isinstance(given, dict) else feeds(given)
        assert_close(self.session.run(None, given), Expected(oracle, self.model, given))
        [(variant, sizes)] = self._recorder.sizes.items()
        launches = (x for wave in variant.waves for x in work.launches_in(wave))
        return sum(sizes(x.measures[0]) for x in launches if x.measures)


def note(model, **options):
    found = nxrt.explain(model, session_options(), claim="all", **options)
    return found.partitions[0].padding


def changed(mask, *cells):
    mask = mask.copy()
    for place, value in cells:
        mask[place] = value
    return mask


def test_each_sequence_keeps_the_span_of_its_needed_tokens():
    tokens = Counting(encoder(head="mean"))
    assert tokens(PADDED) == 34
    assert tokens(np.ones((3, 20))) == 60
    assert tokens(spans(20, (15, 20), (4, 9), (7, 8))) == 11
    assert tokens(changed(PADDED, (np.s_[2, 2:9], 0))) == 34  # A hole is computed.
    assert tokens(changed(PADDED, (1, 0))) == 51  # With no key in view, all keys count.
    assert tokens(spans(150, (0, 150), (33, 131), (140, 150))) == 258
    assert tokens([[1], [0]]) == 2


@pytest.mark.parametrize("shape", [(0, 5), (0, 0)])
def test_an_empty_batch(shape):
    given = feeds(np.ones(shape))
    assert nxrt_session(encoder(head="mean")).run(None, given)[0].shape == (0, 1, WIDTH)


@slow
def test_a_classifier_gets_its_token_even_if_that_is_masked():
    tokens = Counting(encoder())
    assert tokens(PADDED) == 34
    assert tokens(spans(20, (5, 9), (1, 2))) == 11


@pytest.mark.parametrize("penalty", [LOWEST, -10000])
def test_other_values_than_zero_and_one(penalty):
    tokens = Counting(encoder(head="mean", penalty=penalty))
    assert tokens(PADDED) == 34
    assert tokens(changed(PADDED, ((1, 6), -1))) == 38  # Hidden as a key, but pooled.
    assert tokens(changed(PADDED, ((1, 6), 2))) == (51 if penalty == LOWEST else 38)
    assert tokens(changed(PADDED, (1, -1))) == 51


@slow
@pytest.mark.parametrize(
    ("mask", "penalty", "count"),
    [
        ("filled", LOWEST, 16), ("filled", -np.inf, 16), ("sdpa", -np.inf, 16),
        ("sdpa", LOWEST, 16), ("relative", -10000, 16), ("causal", LOWEST, 16),
        ("both_ways", LOWEST, 16),
        ("both_ways", -np.inf, 40),  # The rows of the padding are NaN, and that spreads.
        ("causal", -np.inf, 25),
        ("added", -np.inf, 40),  # 0 x -inf
    ],
)  # fmt: skip
def test_spellings_of_the_mask(mask, penalty, count):
    tokens = Counting(encoder(mask, "mean", penalty))
    assert tokens(spans(20, (0, 5), (9, 20))) == count
    tokens(changed(PADDED, (1, 0), (np.s_[2, 2:9], 0)))


@slow
@pytest.mark.parametrize(
    ("head", "count"), [("last", 60), ("product", 34), ("max", 34), ("cleared", 34), ("query", 34)]
)
def test_ways_to_read_the_rows(head, count):
    tokens = Counting(encoder(head=head))
    assert tokens(PADDED) == count
    assert tokens(spans(20, (17, 20), (0, 0))) == (40 if head == "query" else 23)


@slow
def test_layers_before_a_step_that_mixes_tokens_are_computed_whole():
    model = encoder(head="mean", between="changed = Softmax<axis = 1>(x1)")
    assert Counting(model)(PADDED) == 34
    names = [step.name for step in nxrt.explain(model, session_options()).partitions[0].steps]
    assert [name.split()[0] for name in names if "attention" in name] == [
        "attention",
        "packed_attention",
    ]


@slow
def test_an_encoder_inside_a_branch():
    inner = encoder(head="mean")
    model = parse("""g (int64[b, s] ids, int64[b, s] mask, bool c) => (y) {
        y = If(c) <then_branch = g () => (y) {}, else_branch = g () => (y) {}> }""")
    for branch in model.graph.node[0].attribute:
        branch.g.node.extend(inner.graph.node)
        branch.g.initializer.extend(inner.graph.initializer)
    model.graph.node[0].output[0] = model.graph.output[0].name = "chosen"
    tokens = Counting(model)
    assert [tokens(feeds(PADDED) | {"c": np.array(c)}) for c in (True, False)] == [34, 34]


@slow
@pytest.mark.parametrize(("sizes", "count"), [("1, 32", 13), ("2, 32", 23), ("2, s", 23)])
def test_fixed_sizes(sizes, count):
    mask = spans(32, (19, 32), (3, 13))[: int(sizes[0])]
    assert Counting(encoder("sdpa", "mean", sizes=sizes))(mask) == count


@slow
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e6])
def test_a_wild_value_in_the_padding_has_its_effect(value):
    tokens, rows = Counting(encoder(head="mean", embeds=False)), random(3, 20, WIDTH)
    assert tokens({"x0": rows, "mask": PADDED}) == 34
    assert tokens({"x0": changed(rows, ((1, 15, 7), value)), "mask": PADDED}) == 51
    assert tokens({"x0": rows, "mask": PADDED}) == 34  # That run's workspace leaves no trace.


@slow
@pytest.mark.parametrize("side", ["before", "after"])
def test_no_skipped_row_is_read(monkeypatch, side):
    """Under guard pages, memory that no kernel wrote holds NaN."""
    monkeypatch.setenv("NXRT_GUARD_PAGES", side)
    tokens = Counting(encoder(head="query"))
    assert tokens(spans(37, (0, 5), (0, 36), (30, 37), (0, 1))) == 79


@slow
def test_a_scale_that_is_computed_from_the_shape():
    between = """sizes = Shape(x1) width = Gather(sizes, last) real_width = Cast<to = 1>(width)
        root = Sqrt(real_width) inverse = Div(one, root) changed = Div(x1, inverse)"""
    assert Counting(encoder(head="mean", between=between))(PADDED) == 34


def test_a_bad_token_in_the_padding_is_an_error():
    session, given = nxrt_session(encoder(head="mean")), feeds(PADDED)
    given["ids"][1, -1] = WORDS
    with pytest.raises(Exception, match=r"Gather node .* an index is out of range"):
        session.run(None, given)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"head": "unmasked_mean"}, "ReduceMean node .* reads its rows"),
        ({"head": "y = Softmax<axis = 1>(rows)"}, "Softmax node .* reads its rows"),
        ({"between": "changed = Log(x1)"}, "nothing shows that the operands .* are finite"),
        ({"wv1": np.full((WIDTH, WIDTH), np.nan, "f")}, "nothing shows .* are finite"),
        ({"penalty": -10000, "wq1": random(WIDTH, WIDTH) * 300}, "might outweigh a mask of -10000"),
        ({"head": "rows"}, "an output shows it. padding=skip would write zeros"),
    ],
)
def test_explain_says_why_padding_is_computed(changes, reason):
    found = nxrt.explain(encoder(**changes), session_options())
    [partition] = found.partitions
    assert not any("packed" in step.name for step in partition.steps)
    assert partition.padding.startswith("Padding is computed") and "Padding is" in str(found)
    assert re.search(reason, partition.padding)


def zeroed(model, given):
    return [on_ort(model, given)[0] * (given["mask"] != 0)[..., None]]


def test_the_option_writes_zeros_for_padding():
    model = encoder(head="rows")
    assert note(model, padding="skip") == SKIPPED
    tokens = Counting(model, padding="skip")
    assert tokens(PADDED, zeroed) == 34
    assert tokens(changed(PADDED, (1, 0), (np.s_[2, 2:9], 0)), zeroed) == 51
    # Each has a plan of its own in the cache.
    check(model, feeds(PADDED), oracle=zeroed, padding="skip")
    check(model, feeds(PADDED))


@slow
def test_the_option_leaves_the_rows_that_ort_reads():
    model, options = encoder(head="unmasked_mean"), {"exclude_ops": "ReduceMean", "padding": "skip"}
    model.graph.output.add(name="rows")
    assert note(model, **options).endswith("it goes on to nodes outside the partition.")
    session, _ = mixed_session(model, claim="all", **options)
    assert_close(session.run(None, feeds(PADDED)), Expected(on_ort, model, feeds(PADDED)))


@slow
@pytest.mark.parametrize("code", ["use", "ignore"])
def test_a_compiled_model_records_the_option(tmp_path, code):
    model, given = encoder(head="rows"), feeds(PADDED)
    compiled = models.embedded(model, tmp_path, padding="skip")
    for options, oracle in ({}, zeroed), ({"padding": "keep"}, on_ort):
        session = models.load(compiled, stored_code=code, **options)
        assert_close(session.run(None, given), Expected(oracle, model, given))


@slow
def test_orts_fused_attention():
    layer = """a# = com.microsoft.Attention<num_heads = 2>(x#, w, b, lengths)
        {} = com.microsoft.SkipLayerNormalization(a#, x#, gain, shift)"""
    body = " ".join(layer.format(y).replace("#", str(i)) for i, y in enumerate(("x1", "rows")))
    model = parse(
        f"""g (int32[b, s] ids, int32[b, s] mask) => (y) {{
        x0, lengths = com.microsoft.EmbedLayerNormalization(
            ids, "", table, table, "", gain, shift, mask)
        {body} y = Gather<axis = 1>(rows, first) }}""",
        w=random(WIDTH, 3 * WIDTH) / 4, b=random(3 * WIDTH), table=random(WORDS, WIDTH),
        gain=1 + random(WIDTH) / 8, shift=random(WIDTH, seed=1), first=0,
    )  # fmt: skip
    assert Counting(model)({name: x.astype(np.int32) for name, x in feeds(PADDED).items()}) == 34


@slow
def test_results_do_not_depend_on_the_threads():
    model, given = encoder(head="mean"), feeds(spans(150, (0, 150), (33, 131), (140, 150)))
    results = [nxrt_session(model, threads=n).run(None, given)[0] for n in (1, 3)]
    np.testing.assert_array_equal(*results)


def test_the_largest_value_of_a_measured_size_bounds_every_run():
    free = Symbols().input_size(0, 0, "n")
    rows = measured("rows", 3 * free)
    width = dim.maximum(dim.ceil_divide(rows, dim.clamp(64 // dim.maximum(rows, 1), 1, 8)), 1)
    formulas = rows * 5, (3 * free - rows) * rows, dim.ceil_divide(rows, width) * width, rows % 7
    assert largest(formulas[0]) == 15 * free
    for size, n in itertools.product(formulas, range(12)):
        most = work.sizes_given(lambda atom, n=n: {"n": n}[atom.name])(largest(size))
        for count in range(3 * n + 1):
            values = {"n": n, "rows": count}
            assert work.sizes_given(lambda atom, values=values: values[atom.name])(size) <= most


@slow
@pytest.mark.parametrize("projected", ["", "q", "kv"])
@pytest.mark.parametrize(("key_heads", "causal"), [(2, 0), (1, 1)])
def test_operands_of_the_attention_that_come_from_outside(projected, key_heads, causal):
    widths = {"q": 32, "k": 16 * key_heads, "v": 16 * key_heads}
    made = (
        f"{x}2 = MatMul({x}, w{x})" if x in projected else f"{x}2 = Identity({x})" for x in "qkv"
    )
    inputs = ", ".join(f"float[n, t, {width}] {x}" for x, width in widths.items())
    text = f"""g ({inputs}, bool[n, 1, t, t] seen, float[n, t, 1] real) => (y) {{ {" ".join(made)}
        a = Attention<q_num_heads = 2, kv_num_heads = {key_heads}, is_causal = {causal}>(
            q2, k2, v2, seen)
        p = MatMul(a, w)
        y = Mul(p, real) }}"""
    weights = {f"w{x}": random(widths[x], widths[x]) / 6 for x in projected}
    model = parse(text, opset=23, w=random(32, 40), **weights)
    given = {x: random(3, 20, width, seed=ord(x)) for x, width in widths.items()}
    seen = np.broadcast_to(PADDED[:, None, None, :] > 0, (3, 1, 20, 20)).copy()
    given |= {"seen": seen, "real": np.float32(PADDED[..., None])}
    tokens = Counting(model)
    assert tokens(given) == 34
    seen[1, 0, 1] = False
    assert tokens(given) > 34


def test_an_attention_with_no_product_around_it_is_not_packed():
    text = """g (float[n, 2, t, 8] x, bool[t, t] seen) => (y) { y = Attention(x, x, x, seen) }"""
    assert Counting(parse(text, opset=23))({"x": random(1, 2, 5, 8), "seen": np.tri(5) > 0}) == 0
