"""Random tree ensembles, in both of ONNX's forms, with rows that fall on their thresholds."""

from collections import defaultdict

import numpy as np
from onnx import helper, numpy_helper

MODES = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
EDGES = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, 2.0, -1.0, 40.0, 1e-45, 3.4028235e38]
FEATURES = 5


def ml_model(op_type, dtype=np.float32, outputs=1, version=3, shape=(None, FEATURES), **attributes):
    results = [f"y{i}" for i in range(outputs)]
    node = helper.make_node(op_type, ["x"], results, "subject", domain="ai.onnx.ml", **attributes)
    x = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
    graph = helper.make_graph(
        [node], "g", [x], list(map(helper.make_empty_tensor_value_info, results))
    )
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", version)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


class Ensemble:
    """Weights are multiples of 1/16, so sums are exact, and ties are common."""

    def __init__(
        self, seed, trees=5, leaves=8, dtype=np.float32, modes=MODES, values=12, features=FEATURES
    ):
        self.rng, self.dtype = np.random.default_rng(seed), dtype
        self.trees, self.leaves, self.modes, self.features = trees, leaves, modes, features
        self.kind = np.float64 if dtype is np.float64 else np.float32
        self.pool = np.append(EDGES, self.rng.standard_normal(values) * 2).astype(self.kind)

    def feeds(self, rows):
        with np.errstate(over="ignore"):
            near = [np.nextafter(self.pool, self.kind(end)) for end in (-np.inf, np.inf)]
        x = self.rng.choice(np.concatenate([self.pool, self.pool, *near]), (rows, self.features))
        if np.issubdtype(self.dtype, np.integer):
            x = self.rng.integers(-3, 4, x.shape)
        return {"x": x.astype(self.dtype)}

    def _shape(self):
        """The children of each node of one tree, or None for a leaf."""
        children, leaves = [None], [0]
        while len(leaves) < self.leaves:
            parent = leaves.pop(self.rng.integers(len(leaves)))
            children[parent] = len(children), len(children) + 1
            leaves += children[parent]
            children += [None, None]
        return children

    def _floats(self, name, values):
        if self.kind is np.float64:
            return {f"{name}_as_tensor": numpy_helper.from_array(np.array(values, np.float64))}
        return {name: [float(x) for x in values]}

    def by_id(self, prefix, targets_of, lowest=-16, base=()):
        """`targets_of(tree)` gives the targets of one leaf."""
        rng, lists = self.rng, defaultdict(list)
        for tree in range(self.trees):
            children = self._shape()
            ids = rng.permutation(len(children)).tolist()
            for node, pair in enumerate(children):
                lists["nodes_treeids"].append(tree)
                lists["nodes_nodeids"].append(ids[node])
                lists["nodes_modes"].append(str(rng.choice(self.modes)) if pair else "LEAF")
                lists["nodes_featureids"].append(int(rng.integers(self.features)))
                lists["nodes_values"].append(rng.choice(self.pool) if pair else 0)
                lists["nodes_missing_value_tracks_true"].append(int(rng.integers(2)))
                lists["nodes_truenodeids"].append(ids[pair[0]] if pair else 0)
                lists["nodes_falsenodeids"].append(ids[pair[1]] if pair else 0)
                for target in () if pair else targets_of(tree):
                    lists[f"{prefix}_treeids"].append(tree)
                    lists[f"{prefix}_nodeids"].append(ids[node])
                    lists[f"{prefix}_ids"].append(int(target))
                    lists[f"{prefix}_weights"].append(rng.integers(lowest, 17) / 16)
        for name in ("nodes_values", f"{prefix}_weights"):
            lists |= self._floats(name, lists.pop(name))
        return dict(lists) | (self._floats("base_values", base) if len(base) else {})

    def regressor(self, targets=1, targets_of=None, base=(), **attributes):
        lists = self.by_id("target", targets_of or (lambda _: range(targets)), base=base)
        return ml_model(
            "TreeEnsembleRegressor",
            self.dtype,
            shape=[None, self.features],
            n_targets=targets,
            **lists | attributes,
        )

    def classifier(self, labels, targets_of=None, lowest=-16, base=(), **attributes):
        lists = self.by_id("class", targets_of or (lambda _: range(len(labels))), lowest, base)
        lists["classlabels_strings" if isinstance(labels[0], str) else "classlabels_int64s"] = (
            labels
        )
        return ml_model("TreeEnsembleClassifier", self.dtype, 2, **lists | attributes)

    def by_position(self, targets=1, **attributes):
        rng, lists, numbers = self.rng, defaultdict(list), [-1, 0, 1, 2, 3, 30, 31]
        for _ in range(self.trees):
            children, first = self._shape(), len(lists["nodes_modes"])
            branches = [node for node, pair in enumerate(children) if pair]
            lists["tree_roots"].append(first)
            for node in branches:
                lists["nodes_modes"].append(min(rng.integers(9), 6))
                lists["nodes_featureids"].append(int(rng.integers(self.features)))
                lists["nodes_splits"].append(rng.choice(self.pool))
                lists["nodes_missing_value_tracks_true"].append(int(rng.integers(2)))
                if lists["nodes_modes"][-1] == 6:
                    lists["membership_values"] += [*rng.choice(numbers, rng.integers(1, 5)), np.nan]
                for side, child in zip(("true", "false"), children[node], strict=True):
                    is_leaf = children[child] is None
                    place = len(lists["leaf_weights"]) if is_leaf else first + branches.index(child)
                    lists[f"nodes_{side}leafs"].append(int(is_leaf))
                    lists[f"nodes_{side}nodeids"].append(place)
                    if is_leaf:
                        lists["leaf_weights"].append(rng.integers(-16, 17) / 16)
                        lists["leaf_targetids"].append(int(rng.integers(targets)))
        for name in lists.keys() & {"nodes_splits", "leaf_weights", "membership_values"}:
            lists[name] = numpy_helper.from_array(np.array(lists[name], self.dtype))
        lists["nodes_modes"] = numpy_helper.from_array(np.uint8(lists["nodes_modes"]))
        return ml_model(
            "TreeEnsemble", self.dtype, version=5, n_targets=targets, **lists | attributes
        )
