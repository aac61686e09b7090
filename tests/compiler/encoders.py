"""Small BERT-like encoders, in the spellings that exporters have used."""

import numpy as np

from tests.support import parse, random

WIDTH, HEADS, WORDS, POSITIONS = 16, 2, 50, 160
LOWEST = np.finfo(np.float32).min

_KEYS = "keys = Unsqueeze(mask, two_axes)"
_ADDED = f"{_KEYS} real = Cast<to = 1>(keys) hidden = Sub(one, real) bias = Mul(hidden, penalty)"
_SQUARE = f"""{_KEYS} shape = Shape(mask) size = Gather(shape, second)
    square = Concat<axis = 0>(second, second, size, size) every = Expand(keys, square)
    seen = Cast<to = 9>(every)"""
_CHOSEN = "bias = Where(seen, zero, penalty)"
MASKS = {
    # What the model computes once, then the logits and the weights of each layer.
    "added": (_ADDED, "logits# = Add(scaled#, bias) weights# = Softmax(logits#)"),
    "filled": (
        "",
        """keys# = Unsqueeze(mask, two_axes) hidden# = Equal(keys#, first)
        logits# = Where(hidden#, penalty, scaled#) weights# = Softmax(logits#)""",
    ),
    "sdpa": (
        f"{_SQUARE} {_CHOSEN}",
        """logits# = Add(scaled#, bias) soft# = Softmax(logits#) nan# = IsNaN(soft#)
        weights# = Where(nan#, zero, soft#)""",
    ),
    "both_ways": (
        f"""{_KEYS} queries = Transpose<perm = [0, 1, 3, 2]>(keys) pairs = Mul(keys, queries)
        seen = Cast<to = 9>(pairs) {_CHOSEN}""",
        "logits# = Add(scaled#, bias) weights# = Softmax(logits#)",
    ),
    "causal": (
        f"{_SQUARE} before = Trilu<upper = 0>(seen) bias = Where(before, zero, penalty)",
        "logits# = Add(scaled#, bias) weights# = Softmax(logits#)",
    ),
    "relative": (
        f"""{_ADDED} length = Shape<start = 1>(mask) ends = Concat<axis = 0>(length, length)
        relative = Slice(distances, corner, ends, two_axes)""",
        "near# = Add(scaled#, relative) logits# = Add(near#, bias) weights# = Softmax(logits#)",
    ),
}

_COLUMN = "column = Unsqueeze(mask, last) share = Cast<to = 1>(column)"
HEADS_OF_MODEL = {
    "first": "token = Gather<axis = 1>(rows, first) y = MatMul(token, classes)",
    "last": "token = Gather<axis = 1>(rows, minus_one) y = MatMul(token, classes)",
    "mean": f"""{_COLUMN} kept = Mul(rows, share) total = ReduceSum(kept, second)
        count = ReduceSum(share, second) safe = Max(count, one) y = Div(total, safe)""",
    "product": "row = Unsqueeze(mask, second) share = Cast<to = 1>(row) y = MatMul(share, rows)",
    "max": """column = Unsqueeze(mask, last) is_real = Cast<to = 9>(column)
        kept = Where(is_real, rows, floor) y = ReduceMax(kept, second)""",
    "query": """token = Slice(rows, origin, second, second) q = MatMul(token, wq0)
        k = MatMul(rows, wk0) v = MatMul(rows, wv0)
        qs = Reshape(q, by_head) ks = Reshape(k, by_head) vs = Reshape(v, by_head)
        qt = Transpose<perm = [0, 2, 1, 3]>(qs) kt = Transpose<perm = [0, 2, 3, 1]>(ks)
        vt = Transpose<perm = [0, 2, 1, 3]>(vs) scores = MatMul(qt, kt)
        logits = Add(scores, bias) weights = Softmax(logits) y = MatMul(weights, vt)""",
    "cleared": f"{_COLUMN} y = Mul(rows, share)",
    "rows": "y = Identity(rows)",
    "unmasked_mean": "y = ReduceMean(rows, second)",
}

_LAYER = """
    q# = MatMul(x#, wq#) k# = MatMul(x#, wk#) v# = MatMul(x#, wv#)
    qs# = Reshape(q#, by_head) ks# = Reshape(k#, by_head) vs# = Reshape(v#, by_head)
    qt# = Transpose<perm = [0, 2, 1, 3]>(qs#) kt# = Transpose<perm = [0, 2, 3, 1]>(ks#)
    vt# = Transpose<perm = [0, 2, 1, 3]>(vs#)
    scores# = MatMul(qt#, kt#) scaled# = Mul(scores#, scale)
    {weights}
    mixed# = MatMul(weights#, vt#) back# = Transpose<perm = [0, 2, 1, 3]>(mixed#)
    joined# = Reshape(back#, by_token) out# = MatMul(joined#, wo#) sum# = Add(out#, x#)
    {next} = LayerNormalization(sum#, gain, shift)"""


def encoder(
    mask="added", head="first", penalty=LOWEST, sizes="b, s", embeds=True, between="", **changed
):
    """`between` turns `x1`, the first layer's result, into `changed`. The rest are constants."""
    once, weights = MASKS[mask]
    start = """words = Gather(table, ids) count_of = Shape<start = 1>(ids)
        places = Slice(positions, origin, count_of) embedded = Add(words, places)
        x0 = LayerNormalization(embedded, gain, shift)"""
    layers = [_LAYER.format(weights=weights, next=name) for name in ("x1", "rows")]
    layers[1] = between + layers[1].replace("x#", "changed" if between else "x#")
    body = " ".join(text.replace("#", str(i)) for i, text in enumerate(layers))
    given = f"int64[{sizes}] ids" if embeds else f"float[{sizes}, {WIDTH}] x0"
    text = f"""g ({given}, int64[{sizes}] mask) => (y) {{
        {start * embeds} {once} {body} {HEADS_OF_MODEL.get(head, head)} }}"""
    names = [f"w{kind}{layer}" for kind in "qkvo" for layer in "01"]
    constants = {name: random(WIDTH, WIDTH, seed=i) / 4 for i, name in enumerate(names)} | {
        "table": random(WORDS, WIDTH), "positions": random(POSITIONS, WIDTH),
        "gain": 1 + random(WIDTH) / 8, "shift": random(WIDTH, seed=1) / 8,
        "classes": random(WIDTH, 5), "distances": random(HEADS, POSITIONS, POSITIONS),
        "by_head": [0, 0, HEADS, WIDTH // HEADS], "by_token": [0, 0, WIDTH],
        "two_axes": [1, 2], "second": [1], "last": [2], "origin": [0], "corner": [0, 0],
        "first": 0, "minus_one": -1, "penalty": np.float32(penalty), "floor": np.float32(-1e9),
        "scale": np.float32(0.35), "one": np.float32(1), "zero": np.float32(0),
    }  # fmt: skip
    words = set(text.translate(str.maketrans("(),", "   ")).split())
    return parse(text, **{name: x for name, x in (constants | changed).items() if name in words})


def feeds(mask):
    mask = np.asarray(mask, np.int64)
    return {"ids": np.random.default_rng(0).integers(0, WORDS, mask.shape), "mask": mask}


def spans(length, *kept):
    """A mask with a sequence for each `(start, end)`."""
    tokens = np.arange(length)
    return np.int64([(start <= tokens) & (tokens < end) for start, end in kept])
