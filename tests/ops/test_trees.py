"""Tree ensembles that are built by hand, against ORT."""

import numpy as np
import pytest
from onnx import helper

import nxrt
from nxrt.ops.ml_scores import TRANSFORMS
from tests.ops.ensembles import FEATURES, MODES, Ensemble, ml_model
from tests.support import (
    ORT_RELEASE,
    assignment,
    check,
    mixed_session,
    nxrt_session,
    on_ort,
    random,
    recorded_plans,
    session_options,
)

slow = pytest.mark.slow
AGGREGATES = "AVERAGE", "SUM", "MIN", "MAX"
WORDS = ["no", "oui, très", "x" * 40]


def agrees(model, *feed_sets, **options):
    """Exactly, unless a transform rounds. PROBIT loses half of its digits near 1/2, in ORT too."""
    session = nxrt_session(model, **options)
    transform = next((x for x in model.graph.node[0].attribute if x.name == "post_transform"), None)
    name = (transform.s.decode() or TRANSFORMS[transform.i]) if transform else "NONE"
    slack = {"NONE": 0, "PROBIT": 2e-3}.get(name, 2e-6)
    for feeds in feed_sets:
        for got, wanted in zip(session.run(None, feeds), on_ort(model, feeds), strict=True):
            if slack and got.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, slack, slack, strict=True)
            else:
                np.testing.assert_array_equal(got, wanted, strict=True)


def kernel_options(model):
    with recorded_plans() as plans:
        nxrt_session(model)
    kernels = (launch.closure.kernel for wave in plans[0] for launch in wave)
    return next(dict(kernel.options) for kernel in kernels if kernel.name == "forest")


def edit(model, **attributes):
    node = model.graph.node[0]
    kept = [x for x in node.attribute if x.name not in attributes]
    del node.attribute[:]
    node.attribute.extend([*kept, *(helper.make_attribute(*x) for x in attributes.items())])
    return model


def random_model(seed, plain):
    """With `plain`, all seeds share two kernels."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[0 if plain else rng.integers(len(choices))]

    dtype, leaves = pick(np.float32, np.float32, np.float64), rng.choice([2, 5, 30, 300])
    modes, values = (MODES, MODES[:1])[rng.integers(2)], rng.choice([12, 900])
    ensemble = Ensemble(seed, rng.choice([1, 3, 17]), leaves, dtype, modes, values)
    targets, transform = pick(1, 3), pick("NONE", "NONE", *TRANSFORMS)
    aggregate, base = pick("SUM", *AGGREGATES), pick((), [0.25, -0.5, 1][:targets])
    targets_of = pick(None, lambda tree: [tree % targets], lambda _: [rng.integers(targets)])
    if seed % 3 == 0:
        codes = AGGREGATES.index(aggregate), TRANSFORMS.index(transform)
        model = ensemble.by_position(targets, aggregate_function=codes[0], post_transform=codes[1])
    elif seed % 3 == 1 and targets > 1:
        model = ensemble.classifier(pick([5, 7, 9], WORDS), targets_of, base=base)
    else:
        model = ensemble.regressor(targets, targets_of, base, aggregate_function=aggregate)
    return edit(model, post_transform=transform) if seed % 3 else model, ensemble


@pytest.mark.parametrize("plain", [True, pytest.param(False, marks=slow)])
def test_random_ensembles(plain):
    for seed in range(18):
        model, ensemble = random_model(seed, plain)
        agrees(model, *map(ensemble.feeds, (1, 30, 200)))


@pytest.mark.parametrize(("leaves", "is_ranked"), [(256, True), (257, False)])
def test_the_method_follows_the_size_of_the_trees(leaves, is_ranked):
    ensemble = Ensemble(1, trees=2, leaves=leaves, modes=MODES[:4])
    model = ensemble.regressor()
    assert kernel_options(model)["is_ranked"] == is_ranked
    agrees(model, *map(ensemble.feeds, (0, 23, 24, 31, 32, 64, 65, 129, 16411)))


@pytest.mark.parametrize("modes", [MODES[:1], MODES], ids=["orders", "equalities"])
def test_a_feature_with_more_thresholds_than_a_byte_can_rank(modes):
    ensemble = Ensemble(2, trees=30, leaves=100, modes=modes, values=5000)
    model = ensemble.regressor()
    assert kernel_options(model)["is_ranked"]
    agrees(model, ensemble.feeds(3000))


@pytest.mark.parametrize(
    ("features", "rank_tables"),
    [(32, 2), *(pytest.param(*x, marks=slow) for x in [(33, 4), (64, 4), (65, 0)])],
)
def test_one_row_looks_up_the_ranks_of_few_features(features, rank_tables):
    ensemble = Ensemble(9, trees=70, leaves=20, features=features)
    model = ensemble.regressor()
    assert kernel_options(model)["rank_tables"] == rank_tables
    agrees(model, *map(ensemble.feeds, (7, 8, 23, 24)))


@pytest.mark.parametrize("leaves", [20, 300])
def test_no_bit_depends_on_the_batch_or_the_threads(leaves):
    ensemble = Ensemble(3, trees=20, leaves=leaves)
    model = edit(ensemble.regressor(), target_weights=random(20 * leaves).tolist())
    x, (one, three) = ensemble.feeds(500)["x"], (nxrt_session(model, threads=n) for n in (1, 3))
    rows = [one.run(None, {"x": row[None]})[0] for row in x]
    for session in (one, three):
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], np.vstack(rows))


def test_a_chain_of_equalities_that_share_a_subtree():
    """So LightGBM's converter spells a set of categories."""
    model = ml_model(
        "TreeEnsembleRegressor", n_targets=1,
        nodes_treeids=[0] * 7, nodes_nodeids=range(7), nodes_featureids=[0, 0, 0, 1, 0, 0, 0],
        nodes_modes=["BRANCH_EQ"] * 3 + ["BRANCH_LT"] + ["LEAF"] * 3,
        nodes_values=[1.0, 2.0, 40.0, 0.0, 0.0, 0.0, 0.0],
        nodes_truenodeids=[3, 3, 3, 4, 0, 0, 0], nodes_falsenodeids=[1, 2, 6, 5, 0, 0, 0],
        target_treeids=[0] * 3, target_nodeids=[4, 5, 6], target_ids=[0] * 3,
        target_weights=[1.0, 2.0, 3.0],
    )  # fmt: skip
    x = np.random.default_rng(0).choice(np.float32([-1, 0, 1, 2, 3, 40, np.nan]), (99, FEATURES))
    agrees(model, {"x": x}, {"x": x[:5]})


@slow
@pytest.mark.parametrize("targets", [2, 8, 9, 20])
def test_leaves_of_many_values(targets):
    ensemble = Ensemble(4, trees=4)
    model = ensemble.regressor(targets + 3, lambda tree: range(tree, tree + targets))
    agrees(model, *map(ensemble.feeds, (1, 70)))


@slow
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_features(dtype):
    ensemble = Ensemble(5, dtype=dtype)
    agrees(ensemble.classifier([4, 5, 6]), ensemble.feeds(50))


@slow
@pytest.mark.skipif(ORT_RELEASE < 27, reason="older releases treat positive weights otherwise")
@pytest.mark.parametrize("named", [[0], [1], [0, 1], None], ids=str)
def test_two_classes(named):
    for seed, (lowest, base, transform) in enumerate(
        [(0, (), "NONE"), (0, (), "LOGISTIC"), (-16, [0.25, 0.5], "SOFTMAX")]
        + [(-16, [0.25], "LOGISTIC")] * bool(named)
    ):
        ensemble = Ensemble(seed, trees=2)
        targets_of = lambda _, rng=ensemble.rng: named or [rng.integers(2)]  # noqa: E731
        model = ensemble.classifier([5, 7], targets_of, lowest, base, post_transform=transform)
        agrees(model, ensemble.feeds(200))


def with_zipmap(model):
    graph, ml = model.graph, {"domain": "ai.onnx.ml", "classlabels_strings": WORDS}
    graph.node.append(helper.make_node("Identity", ["y0"], ["label"]))
    graph.node.append(helper.make_node("ZipMap", ["y1"], ["scores"], **ml))
    graph.output[0].name, graph.output[1].name = "label", "scores"
    return model


@pytest.fixture
def wordy():
    """Its lists are long enough to be read as arrays."""
    ensemble = Ensemble(6, trees=9, leaves=40)
    return with_zipmap(ensemble.classifier(WORDS, lambda tree: [tree % 3])), ensemble.feeds(77)


def assert_same_answers(session, model, feeds):
    (labels, scores), wanted = session.run(None, feeds), on_ort(model, feeds)
    assert (labels.tolist(), scores) == (wanted[0].tolist(), wanted[1])
    assert set(labels) == set(WORDS)


def test_string_labels_before_a_zipmap(wordy):
    for _ in ("planned", "cached"):
        session, _ = mixed_session(wordy[0])
        assert assignment(session)["CPUExecutionProvider"] == [["ZipMap"]]
        assert_same_answers(session, *wordy)
    assert session.run(None, {"x": wordy[1]["x"][:0]})[0].shape == (0,)


@slow
@pytest.mark.parametrize("stored_code", ["trusted", "ignore"])
def test_a_compiled_model_with_string_labels(wordy, tmp_path, stored_code):
    path, _ = nxrt.compile(wordy[0], tmp_path / "forest.onnx")
    session = nxrt.session(path, session_options(), stored_code=stored_code)
    assert assignment(session)[nxrt.get_ep_name()] == [["EPContext"]]
    assert ["TreeEnsembleClassifier"] not in assignment(session)["CPUExecutionProvider"]
    assert_same_answers(session, *wordy)


@slow
@pytest.mark.parametrize("cpu", ["x86-64-v2", "x86-64-v4", "armv8-a"])
def test_it_compiles_for_other_cpus(cpu, tmp_path):
    ensemble = Ensemble(10, trees=40)
    model = ensemble.regressor()
    path, _ = nxrt.compile(model, tmp_path / "forest.onnx", cpu=cpu, strict=True)
    session = nxrt.session(path, session_options())
    for feeds in map(ensemble.feeds, (3, 40, 200)):
        np.testing.assert_array_equal(session.run(None, feeds), on_ort(model, feeds))


@slow
def test_the_tools(wordy):
    model, feeds = wordy
    assert "TreeEnsembleClassifier" in str(nxrt.explain(model))
    assert "TreeEnsembleClassifier" in str(nxrt.profile(model, feeds))
    assert nxrt.check(model, feeds).ok


def test_forests_that_differ_in_one_long_list_share_no_cached_plan():
    ensemble = Ensemble(7, trees=9, leaves=70)
    model = ensemble.regressor()
    for weight in (1.0, 2.0):
        check(edit(model, target_weights=[weight] * 630), ensemble.feeds(3))


def stump(**changes):
    attributes = {
        "n_targets": 1, "nodes_treeids": [0] * 5, "nodes_nodeids": range(5),
        "nodes_featureids": [0] * 5, "nodes_values": [0.0] * 5,
        "nodes_modes": ["BRANCH_LEQ"] * 2 + ["LEAF"] * 3,
        "nodes_truenodeids": [1, 3, 0, 0, 0], "nodes_falsenodeids": [2, 4, 0, 0, 0],
        "target_treeids": [0] * 3, "target_nodeids": [2, 3, 4], "target_ids": [0] * 3,
        "target_weights": [1.0, 2.0, 3.0],
    }  # fmt: skip
    return ml_model("TreeEnsembleRegressor", **attributes | changes)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"nodes_truenodeids": [1, 0, 0, 0, 0]}, "tree 0 has a cycle"),
        ({"nodes_falsenodeids": [2, 1, 0, 0, 0]}, "tree 0 has a cycle"),
        ({"nodes_truenodeids": [1, 9, 0, 0, 0]}, "tree 0 has no node 9"),
        ({"target_nodeids": [2, 3, -4]}, "tree 0 has no node -4"),
        ({"nodes_nodeids": [0, 1, 2, 3, 3]}, "tree 0 has two nodes with the id 3"),
        ({"nodes_featureids": [0, 5, 0, 0, 0]}, "a branch tests feature 5, but the input has 5"),
        ({"nodes_featureids": [-1, 0, 0, 0, 0]}, "a branch tests feature -1"),
        ({"target_ids": [0, 1, 0]}, "a leaf names target 1, but there are 1"),
        ({"nodes_values": [0.0]}, "the lists of its nodes differ in length"),
    ],
)
def test_a_malformed_tree_fails_the_session(changes, cause):
    with pytest.raises(Exception, match=f"TreeEnsembleRegressor node 'subject': {cause}"):
        mixed_session(stump(**changes))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tree_roots": [1]}, "it has no node 1"),
        ({"nodes_truenodeids": [2]}, "it has no leaf 2"),
        ({"nodes_trueleafs": [0], "nodes_truenodeids": [0]}, "tree 0 has a cycle"),
    ],
)
def test_a_malformed_tree_by_position_fails_the_session(changes, cause):
    with pytest.raises(Exception, match=f"TreeEnsemble node 'subject': {cause}"):
        mixed_session(edit(Ensemble(0, trees=1, leaves=2).by_position(), **changes))


def test_a_leaf_without_a_weight():
    weights = {"target_treeids": [0], "target_nodeids": [3], "target_ids": [0]}
    model = stump(nodes_values=[0.0, 0.0, 7.0, 8.0, 9.0], target_weights=[2.0], **weights)
    agrees(model, {"x": random(9, FEATURES)})


def test_a_run_with_too_few_features_fails():
    session = check(
        stump(shape=[None, None], nodes_featureids=[0, 3, 0, 0, 0]), {"x": random(9, 4)}
    )
    with pytest.raises(Exception, match="'subject': a branch tests feature 3, but the input has 3"):
        session.run(None, {"x": random(9, 3)})


def test_a_vector_is_one_row_and_a_leaf_is_a_tree():
    check(stump(version=1, shape=[FEATURES]), {"x": random(FEATURES)})
    model = Ensemble(8, leaves=1).regressor()
    agrees(model, {"x": random(1, FEATURES)}, {"x": random(40, FEATURES)})


def test_the_gpu_declines_it():
    from nxrt.compiler.cuda.support import refusals

    _, provider = mixed_session(stump())
    [reason] = refusals(provider.partitions[0].graph).values()
    assert reason == "it has no CUDA form: its kernel is written for the CPU alone"
