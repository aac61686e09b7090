import subprocess

import pytest

from nxrt.abi import generated, structs
from scripts import generate_abi
from scripts.generate_abi import HeaderError, Headers

HEADER = """
typedef enum Colour {
  RED,  // commas, and {braces}; in comments
  GREEN = 0x10,
  BLUE,
  USUAL = GREEN,
} Colour;
typedef void(ORT_API_CALL* Visitor)(int depth);
struct Shop;
struct Shop {
  uint32_t version;
  /** ORT_API2_STATUS(Hidden, int x); */
  const char*(ORT_API_CALL* Name)(void)NO_EXCEPTION;
  ORT_API2_STATUS(Paint, _In_ const Wall* wall, enum Colour colour,
                  _In_reads_(n) const char* names[], _In_ size_t n, _In_z_ const char* note);
  /** \\since Version 1.99. */
  ORT_CLASS_RELEASE(Brush);
  ORT_API_T(bool, Walk, void (*step)(void*, size_t), Visitor visitor, int64_t limit);
};
struct Odd { ORT_API_T(void, Weigh, long double grams); };
struct Conditional {
#if SMALL
  int size;
#endif
};
"""


def render(functions=None, structs=None, enums=None):
    module = {}
    exec(generate_abi.render(Headers(HEADER), functions or {}, structs or {}, enums or {}), module)
    return module


def test_slots_count_every_member_and_only_listed_functions_are_kept():
    module = render({"Shop": ["Walk", "ReleaseBrush"]})
    assert module["NEWER_FUNCTIONS"] == {"ReleaseBrush": 99}
    assert module["FUNCTIONS"] == {
        "Shop": {"ReleaseBrush": (3, "void(ptr)"), "Walk": (4, "bool(ptr, ptr, int64)")}
    }


def test_offsets_count_every_member_and_only_listed_ones_are_kept():
    assert render(structs={"Shop": ["Paint", "Name"]})["STRUCTS"] == {
        "Shop": {"Name": (8, "str()"), "Paint": (16, "status(ptr, int, ptr, size, str)")}
    }


def test_enums_continue_from_given_values():
    members = render(enums={"Colour": ["RED", "BLUE", "UAL"]})["Colour"].__members__
    assert members == {"RED": 0, "BLUE": 17, "USUAL": 16}


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ({"functions": {"Shop": ["Hidden"]}}, "Shop has no Hidden"),
        ({"structs": {"Shop": ["Hidden"]}}, "Shop has no Hidden"),
        ({"enums": {"Colour": ["PINK"]}}, "Colour has no PINK"),
        ({"structs": {"Absent": []}}, "no struct Absent"),
        ({"enums": {"Absent": []}}, "no enum Absent"),
        ({"structs": {"Odd": []}}, "unknown type"),
        ({"structs": {"Conditional": []}}, "depends on the preprocessor"),
    ],
)
def test_the_parser_refuses_to_guess(wanted, message):
    with pytest.raises(HeaderError, match=message):
        render(**wanted)


def test_check_reports_a_difference_and_writes_nothing(tmp_path, monkeypatch, capsys):
    for name, text in zip(generate_abi.HEADERS, [HEADER, ""], strict=True):
        (tmp_path / name).write_text(text)
    for name, wanted in {"FUNCTIONS": {"Shop": ["Walk"]}, "STRUCTS": {}, "ENUMS": {}}.items():
        monkeypatch.setattr(generate_abi, name, wanted)
    output = tmp_path / "generated.py"
    arguments = [str(tmp_path), "--output", str(output)]
    assert generate_abi.main(arguments) == 0
    assert generate_abi.main([*arguments, "--check"]) == 0
    output.write_text(output.read_text().replace("(4,", "(5,"))
    assert generate_abi.main([*arguments, "--check"]) == 1
    assert '+        "Walk": (4,' in capsys.readouterr().out
    assert "(5," in output.read_text()


def test_the_generated_module_holds_what_the_script_lists():
    listed = generate_abi.FUNCTIONS | generate_abi.STRUCTS
    held = generated.FUNCTIONS | generated.STRUCTS
    assert {x: set(held[x]) for x in held} == {x: set(listed[x]) for x in listed}


@pytest.mark.slow
def test_the_generated_module_matches_the_real_headers(real_headers):
    assert generate_abi.main([str(real_headers), "--check"]) == 0


@pytest.mark.slow
def test_a_c_compiler_agrees_with_every_offset(real_headers):
    offsets = [
        (table, name, 8 * slot)
        for table, functions in generated.FUNCTIONS.items()
        for name, (slot, _) in functions.items()
    ] + [
        (struct, member, offset)
        for struct, members in generated.STRUCTS.items()
        for member, (offset, _) in members.items()
    ]
    source = '#include <stddef.h>\n#include "onnxruntime_c_api.h"\n' + "".join(
        f'_Static_assert(offsetof(struct {struct}, {member}) == {offset}, "{member}");\n'
        for struct, member, offset in offsets
    )
    source += "".join(
        f'_Static_assert(sizeof(struct {struct}) <= {structs.BYTES // 2}, "{struct}");\n'
        for struct in generated.STRUCTS
    )
    command = ["cc", "-fsyntax-only", "-I", real_headers, "-x", "c", "-"]
    result = subprocess.run(command, input=source, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr
