"""MoE and QMoE."""

import numpy as np
import pytest

from nxrt.kernels.specs.experts import Experts
from tests.support import Fixed, check, kernel_names, nxrt_session, one_node, random, recorded_plans
from tests.versions import recent_schema

pytestmark = recent_schema
slow = pytest.mark.slow
EXPERTS = 5
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
GPT_OSS = SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.7}


def codes(*shape):
    return Fixed(np.random.default_rng(shape).integers(0, 256, shape, np.uint8))


def mixture(tokens, hidden=64, inner=96, *, bits=0, extras=("bias",), dtype=np.float32, **options):
    """A model and its feeds. With `bits` it is a QMoE."""
    block, rows = options.get("block_size"), inner * (2 if "swiglu_fusion" in options else 1)
    inputs, zeros = [random(*tokens, hidden), random(int(np.prod(tokens)), EXPERTS, seed=1)], []
    inputs = [x.astype(dtype) for x in inputs]
    for columns, depth in ((rows, hidden), (hidden, inner)):
        if bits:
            scales = random(EXPERTS, columns, *([depth // block] if block else [])) / 2**bits
            inputs += [codes(EXPERTS, columns, depth * bits // 8), Fixed(scales.astype(dtype))]
        else:
            inputs.append(Fixed(random(EXPERTS, columns, depth, dtype=dtype) / 8))
        inputs.append(Fixed(random(EXPERTS, columns, dtype=dtype)) if "bias" in extras else None)
        has_zeros = "zeros" in extras
        zeros.append(codes(EXPERTS, columns, -(-depth // block * bits // 8)) if has_zeros else None)
    if bits:
        shares = random(*inputs[1].shape, seed=2) + 1 if "router_weights" in extras else None
        inputs += [None, None, None, *zeros, None, shares]
        options["expert_weight_bits"] = bits
    name = "QMoE" if bits else "MoE"
    return one_node(name, *inputs, domain="com.microsoft", symbolic=True, **{"k": 2} | options)


def check_mixture(kernel, *, tolerance=2e-5, **options):
    cases = [mixture((1, count), **options) for count in (1, 7, 3 * Experts.most_rows)]
    with recorded_plans() as plans:
        check(cases[0][0], *(feeds for _, feeds in cases), tolerance=tolerance, terms=100)
    [waves] = plans
    assert kernel_names(waves).count(kernel) == 2


@pytest.mark.parametrize(
    "options",
    [
        GPT_OSS | {"normalize_routing_weights": 1, "hidden": 37, "inner": 21},
        pytest.param({"extras": (), "k": EXPERTS}, marks=slow),
        pytest.param({"activation_type": "gelu", "k": 1}, marks=slow),
        pytest.param({"activation_type": "silu"}, marks=slow),
    ],
)
def test_float_experts(options):
    check_mixture("experts", **options)


@pytest.mark.parametrize(
    "options",
    [
        GPT_OSS | {"bits": 4, "block_size": 32, "extras": ("bias", "zeros")},
        pytest.param(SWIGLU | {"bits": 4, "hidden": 38, "inner": 22}, marks=slow),
        pytest.param(SWIGLU | {"bits": 8, "extras": ("router_weights",)}, marks=slow),
        pytest.param(
            SWIGLU | {"bits": 4, "extras": ("router_weights",), "normalize_routing_weights": 1},
            marks=slow,
        ),
        pytest.param({"bits": 4, "block_size": 16, "activation_type": "silu"}, marks=slow),
        pytest.param(SWIGLU | {"bits": 2, "dtype": np.float16, "tolerance": 1e-2}, marks=slow),
    ],
)
def test_quantized_experts(options):
    check_mixture("blockwise_experts", **options)


@slow
def test_accuracy_level_4_rounds_the_rows_to_int8():
    options = SWIGLU | {"bits": 4, "block_size": 32}
    exact, feeds = mixture((30,), **options)
    with recorded_plans() as plans:
        [y] = nxrt_session(mixture((30,), accuracy_level=4, **options)[0]).run(None, feeds)
    [wanted] = check(exact, feeds, tolerance=2e-5, terms=100).run(None, feeds)
    assert "round_runs" in kernel_names(plans[0])
    assert np.linalg.norm(y - wanted) < 2e-2 * np.linalg.norm(wanted)


@slow
def test_large_weights_that_are_exact_in_16_bits():
    model, feeds = mixture((9,), 130, 110, extras=())
    for weights in model.graph.initializer:
        weights.raw_data = (np.frombuffer(weights.raw_data, np.uint32) & 0xFFFF0000).tobytes()
    with recorded_plans() as plans:
        check(model, feeds, tolerance=2e-5, terms=130)
    kernels = [x.closure.kernel for wave in plans[0] for x in wave]
    assert [str(dict(x.options)["right"]) for x in kernels if x.spec is Experts] == ["bfloat16"] * 2


def test_ties_go_to_the_later_expert_and_no_tokens_give_no_rows():
    model, feeds = mixture((1, 4), hidden=37, inner=21, normalize_routing_weights=1, **GPT_OSS)
    tied = feeds | {"x1": np.rint(feeds["x1"] / 2)}
    session = check(model, tied, tolerance=2e-5, terms=100)
    assert session.run(None, {"x0": feeds["x0"][:, :0], "x1": feeds["x1"][:0]})[0].size == 0
    with pytest.raises(Exception, match=r"MoE node 'subject'.*router_probs"):
        session.run(None, feeds | {"x1": feeds["x1"][:3]})


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_sparse_mixer": 1, "normalize_routing_weights": 1}, "'use_sparse_mixer' is not"),
        (SWIGLU | {"swiglu_fusion": 2}, "swiglu_fusion=2 is not supported"),
        ({"bits": 4, "weights_prepacked": 1}, "'weights_prepacked' is not"),
        ({"bits": 4, "block_size": 64}, "that divides 96"),
        ({"k": EXPERTS + 1}, "top 6 of"),
    ],
)
def test_other_forms_are_refused_with_a_reason(options, reason):
    model, feeds = mixture((3,), **options)
    with pytest.raises(Exception, match=reason):
        nxrt_session(model).run(None, feeds)
