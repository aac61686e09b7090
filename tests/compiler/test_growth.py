"""Planning grows in step with the graph, and the number of kernels does not grow with it."""

import cProfile
from unittest import mock

import numpy as np
import pytest

from nxrt.ep.variants import Partition
from tests.support import check, nxrt_session, parse, random, recorded_plans


def each(text, count, separator=" "):
    """`text` for each `k` up to `count`, in which `j` is `k + 1`."""
    return separator.join(text.format(k=k, j=k + 1) for k in range(count))


def joining(op, count, shape="n{k}, 4"):
    inputs = each(f"float[{shape}] x{{k}}", count, ",")
    return parse(f"g ({inputs}) => (float[] y) {{ y = {op}({each('x{k}', count, ',')}) }}")


def chain(link, count, first="", **constants):
    """Each link makes `c{j}` from `c{k}`, and may read an input `x{k}` with a length of its own."""
    inputs, links = each("float[n{k}, 4] x{k}", count, ","), each(link, count)
    text = f"g (float[m, 4] c0, {inputs}) => (float[] c{count}) {{ {first} {links} }}"
    return parse(text, **constants)


def split(count):
    names, outputs = each("y{k}", count, ","), each("float[] y{k}", count, ",")
    return parse(f"g (float[n] x, int64[{count}] s) => ({outputs}) {{ {names} = Split(x, s) }}")


GRAPHS = {
    "concat": lambda n: joining("Concat<axis=0>", n),
    "sum": lambda n: joining("Sum", n),
    "max": lambda n: joining("Max", n, "n{k}, m{k}"),
    "split": split,
    "concats": lambda n: chain("c{j} = Concat<axis=0>(c{k}, x{k})", n),
    "adds": lambda n: chain("c{j} = Add(c{k}, x{k})", n),
    "shapes": lambda n: chain(
        "s{j} = Add(s{k}, zero) c{j} = Reshape(c{k}, s{j})", n, "s0 = Shape(c0)", zero=np.int64(0)
    ),
}


def plan(model):
    """The launches of a model. No kernel is built."""
    with recorded_plans() as plans, mock.patch.object(Partition, "_add_variant"):
        nxrt_session(model, threads=1)
    [waves] = plans
    return [launch for wave in waves for launch in wave]


def calls_to_plan(model):
    profile = cProfile.Profile()
    profile.runcall(plan, model)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.slow
@pytest.mark.parametrize("name", GRAPHS)
def test_four_times_the_graph_takes_four_times_the_calls(name):
    plan(GRAPHS[name](2))
    small, large = (calls_to_plan(GRAPHS[name](count)) for count in (20, 80))
    assert large < 4.4 * small


@pytest.mark.slow
@pytest.mark.parametrize("count", [15, 40])
def test_sizes_of_many_parts_are_right(count):
    """Past 16 parts, a sum or a broadcast is abridged."""
    lengths = [k % 5 for k in range(count)]
    check(GRAPHS["concat"](count), {f"x{k}": random(n, 4, seed=k) for k, n in enumerate(lengths)})
    check(split(count), {"x": random(sum(lengths)), "s": np.array(lengths)})


@pytest.mark.slow
def test_a_broadcast_of_many_parts_is_right():
    rows = [[3 if k == wide else 1 for k in range(20)] for wide in (0, 19, None)]
    feeds = ({f"x{k}": random(n, 4, seed=k) for k, n in enumerate(row)} for row in rows)
    check(GRAPHS["sum"](20), *feeds, terms=20)


LOOKUPS = {
    "gather": "e{k} = Gather(t{k}, i)",
    "hashed": "h{k} = Mod(i, r{k}) e{k} = Gather(t{k}, h{k})",
    "clipped": 'h{k} = Clip(i, "", r{k}) e{k} = Gather(t{k}, h{k})',
    "one_hot": "h{k} = OneHot(i, r{k}, values) e{k} = ReduceMean(h{k}, last)",
}


def recommender(lookup, rows):
    count, constants = len(rows), {"values": np.float32([0, 1]), "last": np.array([-1])}
    for k, n in enumerate(rows):
        constants |= {f"t{k}": random(n, 16), f"r{k}": np.int64(n - 1)}
    nodes = f"{each(lookup, count)} y = Concat<axis=1>({each('e{k}', count, ',')})"
    return parse(f"g (int64[n] i) => (float[] y) {{ {nodes} }}", **constants)


@pytest.mark.parametrize("name", LOOKUPS)
def test_tables_with_different_numbers_of_rows_share_kernels(name):
    launches = plan(recommender(LOOKUPS[name], range(100, 160)))
    assert len(launches) >= 60
    assert len({launch.closure.kernel for launch in launches}) <= 10


def test_a_shared_kernel_checks_each_table_by_its_own_rows():
    session = check(recommender(LOOKUPS["gather"], [9, 5]), {"i": np.array([-5, 4, -1])})
    with pytest.raises(Exception, match=r"gather1.*out of range"):
        session.run(None, {"i": np.array([5])})
