"""Translates the PTX that NVVM emits for nxrt's kernels into C, so that a CPU can run it.

It knows only the instructions that those kernels use, and refuses any other.
"""

import ctypes
import hashlib
import re
import subprocess
import tempfile
from pathlib import Path

from nxrt.jit import store

_MACHINE = Path(__file__).with_name("machine.h").read_text()
_TYPE = re.compile(r"[bsuf]\d+|pred")
_SPECIAL = {"%tid.x": "t->tid", "%ctaid.x": "ctaid"}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_COMPARISONS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
_ROUNDINGS = {"rzi": "trunc", "rni": "rint", "rmi": "floor", "rpi": "ceil"}
_FUNCTIONS = {"abs": "fabs", "min": "fmin", "max": "fmax", "fma": "fma", "sqrt": "sqrt"}
_FUNCTIONS |= {"ex2": "exp2", "lg2": "log2", "sin": "sin", "cos": "cos"}
_SPACES = {"shared": "SHARED", "local": "LOCAL"}


def _c_type(kind):
    return "u8" if kind == "pred" else kind.replace("b", "u")


def _width(kind):
    return int(_c_type(kind)[1:])


class _Translator:
    def __init__(self):
        self.registers, self.symbols, self.tables = {}, {}, []
        self.room = {"shared": 0, "local": 0}
        self.points = 0

    def declare(self, text):
        pattern = r"\.(\w+)\s+\.align\s+(\d+)\s+\.(\w+)\s+([\w$]+)(?:\[(\d+)\])?(?:\s*=(.*))?"
        space, align, kind, name, count, content = re.search(pattern, text, re.DOTALL).groups()
        if space in self.room:
            start = -(-self.room[space] // int(align)) * int(align)
            self.symbols[name] = str(start)
            self.room[space] = start + int(count or 1) * _width(kind) // 8
        else:
            table = f"table{len(self.tables)}"
            self.tables.append(
                f"static {_c_type(kind)} {table}[{count or 1}] = {content or '{0}'};"
            )
            self.symbols[name] = f"(TABLE + (u64){table})"

    def raw(self, operand):
        if operand in _SPECIAL or operand in self.symbols:
            return _SPECIAL.get(operand) or self.symbols[operand]
        if re.fullmatch(r"0[fd][0-9A-F]{8,}", operand):
            return f"0x{operand[2:]}ull"
        if re.fullmatch(r"-?(\d+|0[xX][0-9a-fA-F]+)U?", operand):
            return f"{int(operand.rstrip('U'), 0) % 2**64}ull"
        assert re.fullmatch(r"%?[A-Za-z_]+\d*", operand) and "tid" not in operand, operand
        return f"t->r[{self.registers.setdefault(operand, len(self.registers))}]"

    def read(self, operand, kind):
        if kind == "pred":
            return f"({self.raw(operand)} & 1)"
        return (
            f"as_{kind}({self.raw(operand)})"
            if kind[0] == "f"
            else f"(({_c_type(kind)}){self.raw(operand)})"
        )

    def write(self, operand, kind, value):
        cast = f"bits_{kind}" if kind[0] == "f" else f"({_c_type(kind)})"
        return f"{self.raw(operand)} = {cast}({value});"

    def pause(self, state):
        self.points += 1
        return f"t->point = {self.points}; return {state}; case {self.points}:;"

    def access(self, name, modifiers, kind, operands):
        values, address = operands if name == "ld" else reversed(operands)
        values = re.findall(r"[^{},\s]+", values)
        base, _, offset = address.strip("[]").partition("+")
        if "param" in modifiers:
            word = f"parameters[{base.rpartition('_')[2]}] >> 8 * {offset or 0}"
            return self.write(values[0], kind.replace("f", "u"), word)
        size, where = len(values) * _width(kind) // 8, f"{self.raw(base)} + {offset or 0}"
        if "shared" in modifiers:
            pointer = f"inside(shared, SHARED_BYTES, (u32)({where}), {size})"
        elif "local" in modifiers:
            pointer = f"inside(t->local, LOCAL_BYTES, {where}, {size})"
        else:
            pointer = f"at(t, {where}, {size}, {'LOADED' if name == 'ld' else 'STORED'})"
        moves = [
            self.write(value, kind, f"p[{i}]")
            if name == "ld"
            else f"p[{i}] = {self.read(value, kind)};"
            for i, value in enumerate(values)
        ]
        return f"{{ {_c_type(kind)} *p = {pointer}; {' '.join(moves)} }}"

    def move(self, kind, to, source):
        if "{" not in to + source:
            return (
                self.write(to, kind, self.read(source, kind))
                if kind[0] != "f"
                else f"{self.raw(to)} = {self.raw(source)};"
            )
        parts = re.findall(r"[^{},\s]+", to if "{" in to else source)
        bits = _width(kind) // len(parts)
        if "{" in to:
            shifted = (f"{self.raw(source)} >> {bits * i}" for i in range(len(parts)))
            return " ".join(map(self.write, parts, [f"u{bits}"] * len(parts), shifted))
        pieces = (f"(u64){self.read(x, f'u{bits}')} << {bits * i}" for i, x in enumerate(parts))
        return self.write(to, kind, " | ".join(pieces))

    def convert(self, modifiers, to, source, value):
        for rounding in modifiers & set(_ROUNDINGS):
            value = f"{_ROUNDINGS[rounding]}({value})"
        if "sat" in modifiers:
            assert to[0] == "f"
            return f"fmin(fmax({value}, 0), 1)"
        assert not modifiers & {"rz", "rm", "rp"}
        if source[0] != "f" or to[0] == "f":
            return value
        bits = _width(to) - (to[0] == "s")
        low, high = f"-0x1p{bits}" if to[0] == "s" else "0", f"({_c_type(to)}){2**bits - 1}ull"
        return f"isnan({value}) ? 0 : {value} >= 0x1p{bits} ? {high} : ({to})fmax({value}, {low})"

    def compare(self, modifiers, kind, a, b):
        [test] = modifiers - {"ftz"}
        if test in ("nan", "num"):
            return f"{'!' * (test == 'num')}isunordered({a}, {b})"
        holds = f"{a} {_COMPARISONS[test[:2]]} {b}"
        if kind[0] != "f":
            return holds
        return (
            f"isunordered({a}, {b}) || {holds}"
            if test[2:]
            else f"!isunordered({a}, {b}) && {holds}"
        )

    def floating(self, name, modifiers, kind, x):
        assert not modifiers & {"rz", "rm", "rp", "sat"}
        if name in _FUNCTIONS:
            return f"{_FUNCTIONS[name]}{'f' * (kind == 'f32')}({', '.join(x)})"
        if name in ("neg", "rcp", "rsqrt"):
            return {"neg": f"-{x[0]}", "rcp": f"1 / {x[0]}", "rsqrt": f"1 / sqrt({x[0]})"}[name]
        if name == "copysign":
            return f"copysign({x[1]}, {x[0]})"
        return f"{x[0]} {(_OPERATORS | {'div': '/'})[name]} {x[1]}"

    def integer(self, name, modifiers, kind, x, counts):
        """`counts` are the same operands read as shift counts."""
        width, wide = _width(kind), "s128" if kind[0] == "s" else "u128"
        a, b, c = (*x, None, None)[:3]
        assert not modifiers & {"cc", "sat"}
        if name in ("mul", "mad"):
            product = f"(({wide}){a} * {b} >> {width})" if "hi" in modifiers else f"(u64){a} * {b}"
            return f"{product} + {c}" if c else product
        if name in _OPERATORS:
            return f"(u64){a} {_OPERATORS[name]} {b}"
        shift = f"({counts[1]} < {width} ? {counts[1]} : {width})" if b else ""
        if name == "bfe":
            field = f"(({wide}){a} >> {counts[1]} << (128 - {counts[2]}))"
            return f"{counts[2]} ? {field} >> (128 - {counts[2]}) : 0"
        if name == "bfi":
            mask = f"((((u128)1 << {counts[3]}) - 1) << {counts[2]})"
            return f"({b} & ~{mask}) | ((u128){a} << {counts[2]} & {mask})"
        if name == "shf":
            count = f"({c} & 31)" if "wrap" in modifiers else f"({c} < 32 ? {c} : 32)"
            both = f"((u64){b} << 32 | {a})"
            return f"{both} << {count} >> 32" if "l" in modifiers else f"{both} >> {count}"
        return {
            "div": f"{b} ? ({wide}){a} / {b} : -1",
            "rem": f"{b} ? ({wide}){a} % {b} : -1",
            "neg": f"-(u64){a}",
            "not": f"~{a}",
            "abs": f"{a} < 0 ? -(u64){a} : {a}",
            "min": f"{a} < {b} ? {a} : {b}",
            "max": f"{a} > {b} ? {a} : {b}",
            "shl": f"(u128){a} << {shift}",
            "shr": f"({wide}){a} >> {shift}",
            "clz": f"{a} ? __builtin_clzll({a}) - {64 - width} : {width}",
            "prmt": f"permute({a}, {b}, {c})",
        }[name]

    def instruction(self, opcode, operands):
        name, *words = opcode.split(".")
        kinds = [word for word in words if _TYPE.fullmatch(word)]
        modifiers = set(words) - set(kinds)
        if name == "bra":
            return f"goto {operands[0]};"
        if name == "ret":
            return "t->point = -1; return DONE;"
        if name in ("bar", "barrier"):
            return self.pause("BARRIER")
        kind, (to, *sources) = kinds[-1], operands
        if name in ("ld", "st"):
            return self.access(name, modifiers, kind, operands)
        if name == "mov":
            return self.move(kind, to, *sources)
        x = [self.read(source, kind) for source in sources]
        if name == "cvta":
            space = next((_SPACES[word] for word in modifiers if word in _SPACES), "0")
            return self.write(to, kind, f"{x[0]} {'-' if 'to' in modifiers else '+'} {space}")
        if name == "shfl":
            assert "bfly" in modifiers
            checked = f"if ({x[2]} != 31 || {x[3]} != 0xFFFFFFFF) abort();"
            sent = f"t->sent = {x[0]}; t->distance = {x[1]}; {checked} {self.pause('SHUFFLE')}"
            return sent + self.write(to.partition("|")[0], kind, "t->received")
        if name == "cvt":
            return self.write(to, kinds[0], self.convert(modifiers, *kinds, x[0]))
        if name == "setp":
            return self.write(to, "pred", self.compare(modifiers, kind, *x))
        if name == "selp":
            return self.write(to, kind, f"{self.read(sources[2], 'pred')} ? {x[0]} : {x[1]}")
        if name == "fma" and "rz" in modifiers:
            return self.write(to, kind, f"fma_toward_zero_{kind}({', '.join(x)})")
        if kind[0] == "f":
            return self.write(to, kind, self.floating(name, modifiers, kind, x))
        result = f"{kind[0]}{2 * _width(kind)}" if "wide" in modifiers else kind
        x[2:3] = [self.read(source, result) for source in sources[2:3]]
        counts = [self.read(source, "u32") for source in sources]
        return self.write(to, result, self.integer(name, modifiers, kind, x, counts))

    def statement(self, text):
        parts = re.fullmatch(
            r"[{}\s]*((?:[\w$]+:[{}\s]*)*)(?:@(!?)(\S+)\s+)?(\S*)\s*(.*)", text, re.DOTALL
        )
        labels, negated, guard, opcode, rest = parts.groups()
        labels = "".join(f"{label}:;" for label in re.findall(r"[\w$]+", labels))
        if ".align" in text:
            self.declare(text)
        if not opcode or opcode.startswith("."):
            return labels
        operands = re.findall(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+", rest)
        try:
            code = self.instruction(opcode, operands)
        except (KeyError, AssertionError, ValueError) as error:
            raise NotImplementedError(f"{opcode} {rest}") from error
        return labels + (
            f"if ({negated}{self.read(guard, 'pred')}) {{ {code} }}" if guard else code
        )


def translate(ptx):
    head, _, entry = re.sub(r"//.*", "", ptx).partition(".visible .entry")
    assert ".func" not in head + entry, "a function was not inlined"
    translator = _Translator()
    for declaration in head.split(";"):
        if ".align" in declaration:
            translator.declare(declaration)
    body = list(map(translator.statement, entry.partition("{")[2].split(";")))
    return "\n".join(
        [
            f"#define REGISTERS {len(translator.registers) + 1}",
            *(f"#define {space.upper()}_BYTES {size}" for space, size in translator.room.items()),
            _MACHINE,
            *translator.tables,
            "static int resume(Thread *restrict t) { switch (t->point) { case 0:",
            *body,
            "} abort(); }",
        ]
    )


def load(ptx):
    """The kernel as `launch(blocks, threads, words, spans, span_count)`, giving a fault or 0.

    Its attribute `traffic` holds the counts of `machine.h`.
    """
    source = translate(ptx)
    name = f"ptx_on_cpu_{hashlib.sha256(source.encode()).hexdigest()[:40]}"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{name}.so")
        if image := store.read(name):
            path.write_bytes(image)
        else:
            flags = (
                "-O1",
                "-shared",
                "-fPIC",
                "-ffp-contract=off",
                "-fno-strict-aliasing",
                "-march=native",
            )
            command = ["cc", *flags, "-x", "c", "-", "-o", path, "-lm"]
            subprocess.run(command, input=source, text=True, check=True)
            store.write(name, path.read_bytes())
        library = ctypes.PyDLL(str(path))
    launch = library.launch
    launch.traffic = (ctypes.c_uint64 * 3).in_dll(library, "traffic")
    launch.argtypes = (*[ctypes.c_uint32] * 2, *[ctypes.c_void_p] * 2, ctypes.c_uint64)
    return launch
