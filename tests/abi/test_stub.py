import ctypes
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import nxrt
from nxrt.abi import stub
from nxrt.abi.stub import code, elf
from nxrt.errors import NxrtError
from nxrt.system import IS_LINUX, IS_WINDOWS
from nxrt.system.files import cache_folder, config_folder
from tests.abi import process
from tests.platforms.files import is_private, let_everyone
from tests.platforms.marks import only_on_linux

REGISTER = """
    import nxrt, onnxruntime as ort
    nxrt.register()
    assert nxrt.get_ep_name() in [device.ep_name for device in ort.get_ep_devices()]
    print(nxrt.get_library_path())
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "caché with spaces"
    monkeypatch.setenv("NXRT_CACHE_DIR", str(folder))
    return folder


def test_the_cache_folder_is_private(cache):
    assert cache_folder() == cache
    assert is_private(cache)


def is_outside_the_cache(path):
    if IS_LINUX:
        return path.startswith("/proc/self/fd/")
    return Path(path).parent.parent.samefile(tempfile.gettempdir()) and is_private(
        Path(path).parent
    )


def test_the_folders_follow_the_platform(tmp_path, monkeypatch):
    monkeypatch.delenv("NXRT_CACHE_DIR", raising=False)
    monkeypatch.delenv("NXRT_CONFIG_DIR", raising=False)
    if IS_WINDOWS:  # Not the profile's part that roams.
        folder = Path(os.environ["LOCALAPPDATA"], "nxrt")
        assert (cache_folder(), config_folder()) == (folder.resolve() / "Cache", folder)
    else:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        assert cache_folder() == tmp_path / "nxrt"


def test_a_folder_that_others_can_write_is_not_used(cache):
    cache.mkdir()
    let_everyone("read", cache)
    assert cache_folder() == cache
    let_everyone("write", cache)
    with pytest.raises(PermissionError, match="other users"):
        cache_folder()
    assert is_outside_the_cache(stub.load_stub().path)
    assert not list(cache.iterdir())


def test_processes_that_start_together_share_one_file(cache):
    processes = [process.start(REGISTER) for _ in range(4)]
    [loaded], [stored] = set(map(process.finish, processes)), cache.iterdir()
    assert stored.samefile(loaded)


def test_a_damaged_file_is_replaced(cache):
    path = Path(process.run("import nxrt; print(nxrt.get_library_path())"))
    image = path.read_bytes()
    path.write_bytes(image[:100])
    assert stub.load_stub().path == str(path)
    assert path.read_bytes() == image


def test_ort_loads_the_stub_without_a_cache_folder(cache):
    cache.write_text("a file is in the way")
    assert is_outside_the_cache(process.run(REGISTER, NXRT_CACHE_DIR=cache / "below"))


def test_a_folder_that_forbids_execution_is_passed_over(cache, monkeypatch):
    def load(path, real=ctypes.CDLL):
        if Path(path).parent.samefile(cache):
            raise OSError("failed to map segment from shared object")
        return real(path)

    monkeypatch.setattr(ctypes, "CDLL", load)
    assert is_outside_the_cache(stub.load_stub().path)


def test_a_path_from_another_process_is_an_error_and_no_crash(cache):
    message = process.run(f"""
        import onnxruntime as ort
        try:
            ort.register_execution_provider_library("copied", {stub.load_stub().path!r})
        except Exception as error:
            print(error)
    """)
    assert "call nxrt.get_library_path() in the process" in message


@pytest.mark.parametrize(
    ("system", "machine"), [("darwin", "x86_64"), ("freebsd14", "amd64"), ("linux", "riscv64")]
)
def test_other_platforms_are_refused(monkeypatch, system, machine):
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr("nxrt.ep.sessions._library", None)
    with pytest.raises(NxrtError, match=rf"Linux \(x86_64, aarch64\).* {system} \({machine}\)"):
        nxrt.get_library_path()


HOST_PROGRAM = r"""
#include <dlfcn.h>
#include <stdio.h>
typedef long Create(long, void *, long, long, long, long);
static long create_status(int code, const char *text) { printf("%d %s\n", code, text); return 7; }
static void *api[] = {create_status};
static void *get_api(unsigned version) { return version == 1 ? api : 0; }
static void *api_base[] = {get_api};
static long target(long a, void *b, long c, long d, long e, long f) {
  return b == api_base ? a + c + d + e + f : -1;
}
int main(int count, char **arguments) {
  void *library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return puts(dlerror()), 1;
  Create *create = dlsym(library, "CreateEpFactories");
  long (*release)(long) = dlsym(library, "ReleaseEpFactory");
  long empty = create(1, api_base, 0, 0, 0, 0);
  *(Create **)dlsym(library, arguments[2]) = target;
  printf("%ld %ld %ld\n", empty, create(1, api_base, 20, 300, 4000, 50000), release(9));
}
"""


@pytest.mark.slow
@only_on_linux("qemu-user runs only there")
def test_the_aarch64_stub_loads_under_qemu(tmp_path):
    """Needs Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross."""
    library, host = tmp_path / "stub.so", tmp_path / "host"
    library.write_bytes(elf.build("aarch64"))
    compiler = ["aarch64-linux-gnu-gcc", "-x", "c", "-", "-o", host, "-ldl"]
    subprocess.run(compiler, input=HOST_PROGRAM, text=True, check=True)
    emulator = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
    output = subprocess.check_output([*emulator, host, library, code.SLOT_SYMBOL], text=True)
    status, results = output.splitlines()
    assert status.startswith("1 call nxrt.get_library_path()")
    assert results == "7 54321 0"
