"""Windows' rules for names and access lists, which any system can check."""

from pathlib import PurePosixPath, PureWindowsPath

import pytest

from nxrt.system.files import NameLocks
from nxrt.system.paths import stays_inside
from nxrt.system.permissions import admits_others
from nxrt.tools.cli import main
from tests.abi import process

ME, YOU = "S-1-5-21-1-2-3-1001", "S-1-5-21-1-2-3-1002"
PROFILE = f"(A;OICIID;FA;;;SY)(A;OICIID;FA;;;BA)(A;OICIID;FA;;;{ME})"


@pytest.mark.parametrize(
    "name",
    [
        *(r"..\x", r"a\..\..\x", r".. \x", r"\x", r"C:\x", "C:x", r"\\?\C:\x", r"\??\C:\x"),
        *(r"\\server\share\x", "x:stream", "x::$DATA", "x.", "x ", "x*", "x\n"),
        *("NUL", "con.bin", "Aux .tar.gz", "a/COM1", "LPT²", "CONIN$"),
    ],
)
def test_a_name_that_only_windows_takes_for_something_else(name):
    assert stays_inside(name, PurePosixPath) and not stays_inside(name, PureWindowsPath)


@pytest.mark.parametrize(
    "name", ["m_nxrt.bin", "./a/b", "console", "COM10", "nul_x", "é 型%.x", ".x"]
)
def test_an_ordinary_name(name):
    assert stays_inside(name, PurePosixPath) and stays_inside(name, PureWindowsPath)


@pytest.mark.parametrize(
    ("sddl", "others"),
    [
        (f"O:{ME}D:AI{PROFILE}", "nothing"),
        (f"O:BAD:AI{PROFILE}", "nothing"),  # As an elevated process makes it.
        ("O:BAD:P(A;OICI;FA;;;SY)(A;OICI;FA;;;BA)(A;OICI;FA;;;OW)", "nothing"),  # As Python does.
        (f"O:{ME}D:(D;;FA;;;WD){PROFILE}(A;OICIIO;GA;;;CO)(A;;FA;;;S-1-15-3-1024-7)", "nothing"),
        (f"O:{ME}D:{PROFILE}(A;OICIID;0x1200a9;;;BU)", "read"),
        (f"O:{ME}D:{PROFILE}(A;;FR;;;{YOU})(A;OICIIO;GXGR;;;BU)", "read"),
        (f"O:{ME}D:AI{PROFILE}(A;ID;0x1301bf;;;AU)", "write"),  # A folder in C:\.
        (f"O:{ME}D:AI{PROFILE}(A;CIID;DCLCRPCR;;;BU)", "write"),  # One in ProgramData.
        (f"O:{ME}D:{PROFILE}(A;;WD;;;{YOU})", "write"),
        (f"O:{ME}D:{PROFILE}(A;OICIIO;GW;;;WD)", "write"),
        (f"O:{ME}D:{PROFILE}(XA;;FA;;;WD;(Member_of {{SID(BU)}}))", "write"),
        (f"O:{YOU}D:{PROFILE}", "write"),
        (f"O:{ME}D:NO_ACCESS_CONTROL", "write"),
        (f"O:{ME}", "write"),
    ],
)
def test_what_an_access_list_lets_others_do(sddl, others):
    assert admits_others(sddl, ME, may_read=False) == (others != "nothing")
    assert admits_others(sddl, ME, may_read=True) == (others == "write")


def test_a_name_is_locked_against_other_processes_until_it_is_released(tmp_path):
    locks, path = NameLocks(), tmp_path / "locks"
    names = "again", "released", "never"  # The first one's byte lies beyond 2 GiB.
    assert all(locks.acquire(path, name) for name in ("again", "again", "released"))
    locks.release("released")
    found = process.run(f"""
        from nxrt.system.files import NameLocks
        locks = NameLocks()
        print(*(locks.acquire({str(path)!r}, name) for name in {names}))
    """)
    assert found.split() == ["False", "True", "True"]
    locks.release("again")
    assert path.stat().st_size == 0
    path.unlink()


def test_a_file_that_powershell_has_redirected_is_named_as_such(tmp_path, capsys):
    (tmp_path / "ops.py").write_text("import nxrt\n", "utf-16")
    assert main(["ops", "--import", str(tmp_path / "ops.py")]) != 0
    assert "ops.py' was saved as UTF-16" in capsys.readouterr().err
