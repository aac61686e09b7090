"""A small transformer, CNN and decoder, as exporters spell them, with ORT's optimiser on."""

import numpy as np

from tests.support import (
    assert_close,
    check,
    kernel_names,
    nxrt_session,
    on_ort,
    parse,
    random,
    recorded_plans,
)

VOCABULARY, WIDTH, HEADS, HEAD_SIZE, POSITIONS = 101, 48, 4, 12, 160


class Network:
    """Collects nodes in ONNX's text syntax. Each method gives the name of its result."""

    def __init__(self):
        self.lines, self.constants = [], {}

    def constant(self, value):
        name, value = f"c{len(self.constants)}", np.asarray(value)
        self.constants[name] = value.astype(np.float32) if value.dtype.kind == "f" else value
        return name

    def weights(self, *shape, scale=1.0, mean=0.0):
        return self.constant(mean + scale * random(*shape, seed=len(self.constants)))

    def node(self, op, *inputs, name=None):
        """An input that is not a name is a constant."""
        name = name or f"t{len(self.lines)}"
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.lines.append(f"{name} = {op}({', '.join(names)})")
        return name

    def model(self, inputs, outputs):
        body = "\n".join(self.lines)
        return parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", **self.constants)

    def project(self, x, depth, columns, name=None):
        return self.node("MatMul", x, self.weights(depth, columns, scale=depth**-0.5), name=name)

    def linear(self, x, depth, columns):
        return self.node("Add", self.project(x, depth, columns), self.weights(columns, scale=0.1))

    def heads(self, x, count):
        split = self.node("Reshape", x, [0, 0, count, HEAD_SIZE])
        return self.node("Transpose<perm = [0, 2, 1, 3]>", split)

    def attention(self, q, k, v, mask):
        scores = self.node("MatMul", q, self.node("Transpose<perm = [0, 1, 3, 2]>", k))
        logits = self.node("Add", self.node("Div", scores, HEAD_SIZE**0.5), mask)
        mixed = self.node("MatMul", self.node("Softmax", logits), v)
        turned = self.node("Transpose<perm = [0, 2, 1, 3]>", mixed)
        return self.node("Reshape", turned, [0, 0, WIDTH])

    def layer_norm(self, x, name=None):
        gain, bias = self.weights(WIDTH, scale=0.1, mean=1), self.weights(WIDTH, scale=0.1)
        return self.node("LayerNormalization", x, gain, bias, name=name)

    def rms_norm(self, x):
        power = self.node("ReduceMean", self.node("Pow", x, 2.0), [-1])
        scaled = self.node("Div", x, self.node("Sqrt", self.node("Add", power, 1e-5)))
        return self.node("Mul", scaled, self.weights(WIDTH, scale=0.1, mean=1))

    def gelu(self, x):
        gate = self.node("Add", self.node("Erf", self.node("Div", x, 2**0.5)), 1.0)
        return self.node("Mul", self.node("Mul", x, gate), 0.5)

    def rotate(self, x, cos, sin):
        half = HEAD_SIZE // 2
        low, high = (self.node("Slice", x, [at], [at + half], [3]) for at in (0, half))
        turned = self.node("Concat<axis = 3>", self.node("Neg", high), low)
        return self.node("Add", self.node("Mul", x, cos), self.node("Mul", turned, sin))

    def convolve(self, x, channels, filters, side, stride=1, group=1):
        """With a batch normalization, which ORT's optimiser folds into the weights."""
        shape = filters, channels // group, side, side
        op = f"Conv<pads = {[side // 2] * 4}, strides = {[stride] * 2}, group = {group}>"
        y = self.node(op, x, self.weights(*shape, scale=np.prod(shape[1:]) ** -0.5))
        statistics = (self.weights(filters, scale=0.1, mean=mean) for mean in (1, 0, 0, 1))
        return self.node("BatchNormalization", y, *statistics)


def transformer():
    """BERT: two layers, a padding mask, and a pooled first token."""
    net = Network()
    length = net.node("Shape<start = 1>", "ids")
    places = net.node("Slice", net.weights(POSITIONS, WIDTH), [0], length)
    words = net.node("Gather", net.weights(VOCABULARY, WIDTH), "ids")
    x = net.layer_norm(net.node("Add", words, places))
    hidden = net.node("Sub", 1.0, net.node("Cast<to = 1>", net.node("Unsqueeze", "mask", [1, 2])))
    mask = net.node("Mul", hidden, np.finfo(np.float32).min)
    for name in (None, "states"):
        q, k, v = (net.heads(net.linear(x, WIDTH, WIDTH), HEADS) for _ in "qkv")
        attended = net.linear(net.attention(q, k, v, mask), WIDTH, WIDTH)
        x = net.layer_norm(net.node("Add", x, attended))
        fed = net.linear(net.gelu(net.linear(x, WIDTH, 100)), 100, WIDTH)
        x = net.layer_norm(net.node("Add", x, fed), name)
    net.node("Tanh", net.linear(net.node("Gather<axis = 1>", x, 0), WIDTH, WIDTH), name="pooled")
    outputs = f"float[b, n, {WIDTH}] states, float[b, {WIDTH}] pooled"
    return net.model("int64[b, n] ids, int64[b, n] mask", outputs)


def cnn():
    """A stem, a block of ResNet, a block of MobileNet, and a classifier."""
    net = Network()
    x = net.node("Relu", net.convolve("image", 3, 40, 5, stride=2))
    x = net.node("MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>", x)
    y = net.convolve(net.node("Relu", net.convolve(x, 40, 40, 3)), 40, 40, 3)
    x = net.node("Relu", net.node("Add", x, y))
    x = net.node("Clip", net.convolve(x, 40, 40, 3, stride=2, group=40), 0.0, 6.0)
    x = net.node("Relu", net.convolve(x, 40, 21, 1), name="features")
    pooled = net.node("Flatten", net.node("GlobalAveragePool", x))
    logits = net.node("Gemm<transB = 1>", pooled, net.weights(10, 21), net.weights(10))
    net.node("Softmax", logits, name="classes")
    return net.model("float[b, 3, h, w] image", "float[b, 21, ?, ?] features, float[b, 10] classes")


CACHES, KEY_HEADS = ["k0", "v0", "k1", "v1"], 2


def decoder():
    """Llama: two layers with rotary positions, grouped queries and a cache of keys and values."""
    net = Network()
    past = net.node("Gather", net.node("Shape", "k0"), 2)
    total = net.node("Add", past, net.node("Gather", net.node("Shape", "ids"), 1))
    places = net.node("Range", past, total, 1)
    ahead = net.node("Greater", net.node("Range", 0, total, 1), net.node("Unsqueeze", places, [1]))
    mask = net.node("Where", ahead, -np.inf, 0.0)
    angles = np.outer(range(POSITIONS), np.tile(0.3 ** np.arange(HEAD_SIZE // 2), 2))
    cos, sin = (net.node("Gather", table, places) for table in (np.cos(angles), np.sin(angles)))

    def cached(new, name):
        held = net.node("Concat<axis = 2>", name, new, name=f"next_{name}")
        copies = [1, 1, HEADS // KEY_HEADS, 1, 1]
        repeated = net.node("Expand", net.node("Unsqueeze", held, [2]), copies)
        return net.node("Reshape", repeated, [0, HEADS, -1, HEAD_SIZE])

    x = net.node("Gather", net.weights(VOCABULARY, WIDTH), "ids")
    for layer in range(2):
        normed, counts = net.rms_norm(x), (HEADS, KEY_HEADS, KEY_HEADS)
        q, k, v = (net.heads(net.project(normed, WIDTH, n * HEAD_SIZE), n) for n in counts)
        k, v = cached(net.rotate(k, cos, sin), f"k{layer}"), cached(v, f"v{layer}")
        attended = net.attention(net.rotate(q, cos, sin), k, v, mask)
        x = net.node("Add", x, net.project(attended, WIDTH, WIDTH))
        normed = net.rms_norm(x)
        gate, up = (net.project(normed, WIDTH, 100) for _ in range(2))
        gated = net.node("Mul", net.node("Mul", gate, net.node("Sigmoid", gate)), up)
        x = net.node("Add", x, net.project(gated, 100, WIDTH))
    net.project(net.rms_norm(x), WIDTH, VOCABULARY, name="logits")
    inputs = (f"float[b, {KEY_HEADS}, p, {HEAD_SIZE}] {name}" for name in CACHES)
    outputs = (f"float[b, {KEY_HEADS}, t, {HEAD_SIZE}] next_{name}" for name in CACHES)
    logits = f"float[b, n, {VOCABULARY}] logits"
    return net.model(", ".join(["int64[b, n] ids", *inputs]), ", ".join([logits, *outputs]))


def tokens(*shape):
    return np.random.default_rng(shape).integers(0, VOCABULARY, shape)


def test_a_transformer_at_several_sizes():
    def feeds(*lengths):
        mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
        return {"ids": tokens(*mask.shape), "mask": mask.astype(np.int64)}

    batches = feeds(1), feeds(16), feeds(33, 7, 1), feeds(100, 129)
    with recorded_plans() as plans:
        check(transformer(), *batches, optimize=True)
    [waves] = plans
    assert kernel_names(waves).count("attention") == 2


def test_a_cnn_at_several_sizes():
    sizes = (1, 1, 1), (1, 64, 64), (3, 37, 50), (2, 97, 9)
    with recorded_plans() as plans:
        check(cnn(), *({"image": random(n, 3, h, w)} for n, h, w in sizes), optimize=True)
    [waves] = plans
    assert "winograd" in kernel_names(waves)


def test_a_decoder_over_several_steps():
    """Each step reads the cache that nxrt made, and the last must equal one pass over it all."""
    model = decoder()
    with recorded_plans() as plans:
        session = nxrt_session(model, optimize=True)
        for batch, steps in (1, [1, 1, 1]), (2, [15, 1, 1, 5, 1]), (1, [97, 1, 33, 1]):
            ids = tokens(batch, sum(steps))
            cache = empty = dict.fromkeys(CACHES, random(batch, KEY_HEADS, 0, HEAD_SIZE))
            logits = []
            for new in np.split(ids, np.cumsum(steps[:-1]), axis=1):
                feeds = {"ids": new.copy()} | cache
                results = session.run(None, feeds)
                assert_close(results, on_ort(model, feeds))
                logits.append(results[0])
                cache = dict(zip(CACHES, results[1:], strict=True))
            stepped = [np.concatenate(logits, axis=1), *cache.values()]
            assert_close(stepped, on_ort(model, {"ids": ids} | empty))
    [waves] = plans
    assert {"attention", "decoding"} <= set(kernel_names(waves))
