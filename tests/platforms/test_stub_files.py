"""The stubs of other systems, as independent tools read them."""

import struct
import subprocess

import lief
import pytest

from nxrt.abi.stub import code, macho, pe


@pytest.fixture
def dylib(tmp_path):
    path = tmp_path / "stub.dylib"
    path.write_bytes(macho.build())
    return path


def assert_exports_hold_the_code(library, exports, functions):
    def read(address, size):
        return bytes(library.get_content_from_virtual_address(address, size))

    assert read(exports.pop(code.RELEASE_SYMBOL), len(functions.release)) == functions.release
    for function, its_slot in (
        (code.CREATE_SYMBOL, code.SLOT_SYMBOL),
        (code.CUSTOM_OPS_SYMBOL, code.CUSTOM_OPS_SLOT_SYMBOL),
    ):
        start, slot = exports.pop(function), exports.pop(its_slot)
        text = read(start, 0x100)
        assert text.startswith(functions.create(slot - start, text.index(code.EMPTY_SLOT_MESSAGE)))
        assert read(slot, 8) == bytes(8)
    assert not exports
    return slot


def test_the_windows_stub_is_a_sound_dll(tmp_path):
    (tmp_path / "stub.dll").write_bytes(pe.build())
    library = lief.PE.parse(tmp_path / "stub.dll")
    assert lief.PE.check_layout(library) == (True, "")
    exports = {entry.name: entry.address for entry in library.get_export().entries}
    slot = assert_exports_hold_the_code(library, exports, code.X86_64_WINDOWS)
    writable = lief.PE.Section.CHARACTERISTICS.MEM_WRITE
    assert library.section_from_rva(slot).has_characteristic(writable)


def test_the_macos_stub_is_a_sound_library(dylib):
    library = lief.MachO.parse(dylib).at(0)
    assert lief.MachO.check_layout(library) == (True, "")
    exports = {entry.symbol.name[1:]: entry.address for entry in library.dyld_info.exports}
    slot = assert_exports_hold_the_code(library, exports, code.AARCH64)
    assert library.segment_from_virtual_address(slot).init_protection == 3
    signature = library.code_signature
    assert signature.data_offset + signature.data_size == dylib.stat().st_size


def what_is_signed(signature):
    """The code directory's version, fields from the page count on, and page hashes."""
    [start] = struct.unpack_from(">I", signature, 16)
    size, version, _, first_hash, name = struct.unpack_from(">5I", signature, start + 4)
    directory = signature[start : start + size]
    return version, directory[28:name], directory[first_hash:]


@pytest.mark.slow
def test_the_macos_signature_agrees_with_sigtool(dylib, tmp_path):
    prefix = tmp_path / "sigtool"
    create = ["micromamba", "create", "--yes", "--quiet", "--prefix", prefix]
    subprocess.run([*create, "-c", "conda-forge", "sigtool"], check=True)
    theirs = subprocess.check_output([prefix / "bin/sigtool", "--file", dylib, "generate"])
    ours = bytes(lief.MachO.parse(dylib).at(0).code_signature.content)
    assert what_is_signed(ours) == what_is_signed(theirs)
