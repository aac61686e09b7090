"""Checks the form that each compiler pass gives. Every test's sessions go through this."""

from nxrt.bytecode import OPERANDS, Op
from nxrt.compiler.fusion.scalars import Load, Tile, reachable
from nxrt.compiler.fusion.steps import AttentionStep, CallStep, ChainStep, LoopStep
from nxrt.compiler.launch import closures_in
from nxrt.dtypes import DType
from nxrt.primitives import tensor as t
from nxrt.primitives.operations import OPERATIONS
from nxrt.primitives.tensor import walk


class Malformed(Exception):
    pass


def need(condition, problem, subject):
    if not condition:
        raise Malformed(f"{problem}: {subject}")


def _check_map(x):
    need(all(source.shape == x.shape for source in x.inputs), "a map broadcasts", x)
    if x.op in ("convert", "reinterpret", "integer_power"):
        return
    first = x.inputs[:1]
    values = {"where": x.inputs[1:], "check": first, "saturate": first}.get(x.op, x.inputs)
    need(len({source.dtype for source in values}) == 1, "a map mixes types", x)
    gives_bool = x.op != "check" and OPERATIONS[x.op].gives_bool
    need(x.dtype is (DType.bool_ if gives_bool else values[0].dtype), "a map changes type", x)


def check_primitives(outputs):
    for x in walk(outputs):
        if isinstance(x, t.View | t.Reshape | t.Buffered | t.Take | t.Reduce):
            need(x.dtype is x.source.dtype, "its type is not its source's", x)
        if isinstance(x, t.Map):
            _check_map(x)
        elif isinstance(x, t.View):
            need(len(x.steps) == len(x.offsets) == x.source.rank, "a view misses an axis", x)
            need(all(a < x.rank for row in x.steps for a, _ in row), "a view has no such axis", x)
        elif isinstance(x, t.Reduce):
            kept = tuple(1 if d in x.axes else size for d, size in enumerate(x.source.shape))
            need(x.shape == kept, "a reduction has the wrong shape", x)
        elif isinstance(x, t.Take):
            indices = [(index.dtype, index.shape) for index in x.inputs[1:]]
            need(indices == [(DType.int64, x.shape)] * x.source.rank, "indices do not fit", x)
        elif isinstance(x, t.Assemble):
            need(len(x.corners) == len(x.inputs), "a piece has no corner", x)
            need({(y.dtype, y.rank) for y in x.inputs} == {(x.dtype, x.rank)}, "odd piece", x)


def _check_rewrite(before, after):
    check_primitives(after)
    kinds = [[(x.dtype, x.shape) for x in outputs] for outputs in (before, after)]
    need(kinds[0] == kinds[1], "the outputs changed", kinds)


def _check_expanded(before, after):
    _check_rewrite(before, after)
    for x in walk(after):
        need(not isinstance(x, t.Conv), "a convolution is left", x)
        if isinstance(x, t.MatMul):
            base = x.source
            while isinstance(base, t.View | t.Reshape):
                base = base.source
            is_held = isinstance(base, t.Buffered | t.Assemble | t.Fill)
            need(is_held, "a product's operand is not in memory", x)


def _reads_and_writes(step):
    if isinstance(step, CallStep):
        return [x.buffer for x in step.inputs], [x.buffer for x in step.results]
    if isinstance(step, ChainStep):
        reads, writes = _reads_and_writes(LoopStep(step.store, None))
        if step.product is None:
            return reads, writes
        more, made = _reads_and_writes(step.product)
        need(made == [step.image.buffer], "a product does not feed its windows", step.store)
        return [x for x in reads if x is not step.image.buffer] + more, writes
    store = step.store if isinstance(step, LoopStep) else step.epilogue.store
    need(store.value.axes <= set(store.axes), "a value uses an axis that no loop runs", store)
    need(store.value.dtype is store.buffer.dtype, "a store changes type", store)
    values = [store.value]
    if isinstance(step, LoopStep):
        need(not any(isinstance(x, Tile) for x in reachable(values)), "a loop has a tile", store)
    elif isinstance(step, AttentionStep):
        values += [step.query, step.key, step.value, step.logits]
        values += [step.padded.spans] if step.padded else []
    else:
        values += [x for x in (step.a, step.b) if not callable(x)]
    return [x.buffer for x in reachable(values) if isinstance(x, Load)], [store.buffer]


def check_steps(_, steps):
    written = set()
    for step in steps:
        reads, writes = _reads_and_writes(step)
        for buffer in reads:
            is_there = buffer.kind in ("input", "weight") or buffer.size == 0
            need(is_there or buffer in written, "read too early", buffer)
        for buffer in writes:
            need(buffer.kind in ("workspace", "output"), "a step writes to", buffer)
            need(buffer.reason, "it is in memory for no reason", buffer)
        written.update(writes)


def check_launches(_, launches):
    for closure in (x for launch in launches for x in closures_in(launch.closure)):
        kernel = closure.kernel
        count = kernel.direct + len(closure.arguments)
        need(count == len(kernel.parameters), "arguments do not match", kernel.name)


def check_waves(launches, waves):
    place = {launch: number for number, wave in enumerate(waves) for launch in wave}
    need(sum(map(len, waves)) == len(launches) and place.keys() == set(launches), "lost", waves)
    written = {}
    for launch in launches:
        for address in (x for x in launch.addresses if x.reads):
            need(written.get(address.buffer, -1) < place[launch], "a race on", address.buffer)
        for address in (x for x in launch.addresses if x.writes):
            written[address.buffer] = max(place[launch], written.get(address.buffer, -1))


def check_program(_, program):
    code, has_effects = program.code.tolist(), False
    need(code[-1][0] == Op.END, "a program does not end", code[-1])
    for instruction in code:
        op, into, *operands = instruction
        kinds = OPERANDS[Op(op)]
        registers = [into, *(x for kind, x in zip(kinds, operands, strict=False) if kind == "r")]
        need(all(0 <= x < program.registers.size for x in registers), "no such register", op)
        need(not any(operands[len(kinds) :]), "an operand too many", instruction)
        need(op != Op.JUMP_UNLESS or 0 <= operands[1] < len(code), "a jump leaves", instruction)
        need(op != Op.GUARD or not has_effects, "a guard comes after an effect", instruction)
        has_effects |= op in (Op.OUTPUT, Op.LAUNCH)


CHECKS = {
    "lower_graph": lambda _, lowered: check_primitives(lowered.outputs),
    "widen_halves": _check_rewrite,
    "fuse_upsampling": _check_rewrite,
    "fuse_image_norms": _check_rewrite,
    "pivot_means": _check_rewrite,
    "recognise_attention": _check_rewrite,
    "skip_unread_rows": _check_rewrite,
    "skip_padding": _check_rewrite,
    "convolve_in_planes": _check_rewrite,
    "expand_products": _check_expanded,
    "shorten_requantization": _check_expanded,
    "tie_embeddings": _check_expanded,
    "fuse": check_steps,
    "split_reductions": check_steps,
    "provide_for_short_rows": check_steps,
    "chain_layers": check_steps,
    "choose_kernels": check_launches,
    "form_waves": check_waves,
    "assemble": check_program,
}


def verify(outcome):
    try:
        CHECKS[outcome.name](outcome.before, outcome.after)
    except Malformed as error:
        raise Malformed(f"after {outcome.name}, {error}") from None
