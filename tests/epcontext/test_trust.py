"""Stored code runs only if a trusted key signed it, or the caller vouches for it."""

import contextlib
import copy
import json
import os
import re
import zlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import nxrt
from nxrt.epcontext import keys
from nxrt.epcontext.reader import StoredModel
from nxrt.errors import NxrtError
from nxrt.jit import store
from tests import support
from tests.epcontext import models
from tests.epcontext.models import DENSE, KEY, assert_computes, load
from tests.platforms.files import is_private, let_everyone


@pytest.fixture
def become(tmp_path, monkeypatch):
    """Switches to another user's configuration folder, and gives that."""

    def switch(user):
        monkeypatch.setenv("NXRT_CONFIG_DIR", str(tmp_path / user / "nxrt"))
        return tmp_path / user / "nxrt"

    monkeypatch.delenv(keys.TRUSTED_KEYS, raising=False)
    return switch


@pytest.fixture
def compiled(become, tmp_path):
    become("author")
    return models.embedded(DENSE, tmp_path)


@contextlib.contextmanager
def reading_code():
    """Gives a list that is no longer empty once any stored code or program has been read."""
    reads, executor, restore = [], StoredModel.executor.func, StoredModel.restore
    with mock.patch.multiple(
        StoredModel,
        executor=property(lambda model: reads.append("kernels") or executor(model)),
        restore=lambda *arguments: reads.append("program") or restore(*arguments),
    ):
        yield reads


def runs_stored_code(model, **options):
    with reading_code() as reads:
        assert_computes(load(model, **options), DENSE)
    return bool(reads)


def reason(model, folder):
    onnx.save(model, folder / "judged.onnx")
    found = nxrt.compatibility(folder / "judged.onnx")
    assert found.verdict == "prefer_recompilation", found
    return found.reason


def test_only_the_author_runs_the_code_unless_someone_vouches(compiled, become, tmp_path):
    public, feeds = nxrt.public_key(), models.feeds_for(DENSE, 9)
    assert runs_stored_code(compiled) and not runs_stored_code(compiled, stored_code="ignore")
    authors = load(compiled).run(None, feeds)
    folder = become("reader")
    assert not runs_stored_code(compiled) and runs_stored_code(compiled, stored_code="use")
    np.testing.assert_array_equal(load(compiled).run(None, feeds), authors)
    assert f"{public}, which is neither yours nor in NXRT_TRUSTED" in reason(compiled, tmp_path)
    assert not folder.exists()
    assert nxrt.public_key() != public and not runs_stored_code(compiled)

    insist = {"session.fail_on_suboptimal_compiled_model": "1"}
    with pytest.raises(Exception, match=r"not optimal.*neither yours"):
        load(compiled, insist)
    assert_computes(load(compiled, insist, stored_code="use"), DENSE)


@pytest.mark.parametrize("listed", ["{}", "00ff, {},", "typo\n{}", '"00ff;{}"\r', "\ufeff{}"])
def test_a_fleet_trusts_its_build_machine(compiled, become, monkeypatch, listed):
    public = nxrt.public_key()
    folder = become("worker")
    monkeypatch.setenv(keys.TRUSTED_KEYS, listed.format(public[:-1]))
    assert not runs_stored_code(compiled)
    monkeypatch.setenv(keys.TRUSTED_KEYS, listed.format(public.upper()))
    assert runs_stored_code(compiled) and not folder.exists()
    [info] = (entry.value for entry in compiled.metadata_props if entry.key == KEY)
    assert nxrt.compatibility(info).verdict == "optimal"


def unsigned(index, body):
    index["info"] = index["info"].partition(";digest=")[0]


def with_info(pattern, replacement):
    def change(index, body):
        index["info"] = re.sub(pattern, replacement, index["info"])

    return change


def vouching_for_itself(index, body):
    unsigned(index, body)
    index["options"]["stored_code"] = "use"


def with_another_program(index, body):
    index["partitions"]["nxrt_0"]["code"] = index["code"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (models.destroy_code, "has changed since it was signed"),
        (with_another_program, "has changed since it was signed"),
        (unsigned, "is not signed"),
        (vouching_for_itself, "is not signed"),
        (with_info("signature=.*", "signature="), "is not signed"),
        (with_info("signature=..", "signature=é"), "signature is not valid"),
        (with_info("digest=", "digest=0"), "signature is not valid"),
        (with_info("cores=", "cores=1"), "signature is not valid"),
    ],
)
def test_a_changed_archive_is_compiled_from_its_source(compiled, tmp_path, change, cause):
    assert runs_stored_code(models.resealed(compiled, lambda index, body: None))
    changed = models.resealed(compiled, change)
    assert not runs_stored_code(changed)
    assert cause in reason(changed, tmp_path)


def test_a_signature_is_worthless_on_another_archive(compiled, become, tmp_path):
    become("stranger")
    theirs = models.embedded(DENSE, tmp_path, cores=3)
    become("author")
    info = models.split(models.payload(compiled))[1]["info"]
    assert not runs_stored_code(models.resealed(theirs, lambda x, _: x.update(info=info)))
    claimed = with_info(r"key=\w+", f"key={nxrt.public_key()}")
    assert not runs_stored_code(models.resealed(theirs, claimed))


def test_a_change_that_keeps_the_crc_is_noticed(compiled, tmp_path):
    content = bytearray(original := models.payload(compiled))
    body, index = models.split(original)
    offset, size = index["code"]
    start = 64 + next(iter(json.loads(body[offset : offset + size])["kernels"].values()))[0]
    # Adding the CRC's own polynomial anywhere leaves it as it was.
    for position, byte in enumerate((0x1DB710641).to_bytes(5, "little"), start):
        content[position] ^= byte
    assert [zlib.crc32(models.split(content)[0])] == index["crc32"]
    forged = models.with_payload(compiled, content)
    assert not runs_stored_code(forged) and "has changed" in reason(forged, tmp_path)


def test_signed_code_does_not_trust_the_model_around_it(compiled):
    """Anyone can put a signed archive into a model that declares other shapes."""
    model = copy.deepcopy(compiled)
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        value.type.tensor_type.ClearField("shape")
    session = load(model)
    for shape in (4, 2), (), (0,):
        with pytest.raises(Exception, match="node 'matmul0"):
            session.run(None, {"x": support.random(*shape)})


def test_no_tool_and_no_interface_reads_a_strangers_code(compiled, become, tmp_path):
    become("reader")
    feeds = models.feeds_for(DENSE, 3)
    with reading_code() as reads:
        assert nxrt.explain(compiled).partitions[0].steps
        assert nxrt.profile(compiled, feeds, threads=1, runs=1).steps
        with pytest.raises(ValueError, match="check its source"):
            nxrt.check(compiled, feeds)
        options = models.options_for_nxrt()
        assert_computes(ort.InferenceSession(compiled.SerializeToString(), options), DENSE)
        again = models.embedded(models.resealed(compiled, models.destroy_code), tmp_path)
    assert not reads
    assert runs_stored_code(again) and b"\xcc" * 64 not in models.payload(again)
    assert nxrt.compatibility(tmp_path / "embedded.onnx").verdict == "optimal"


def test_racing_threads_agree_on_one_private_key(become, monkeypatch):
    folder, umask = become("new"), os.umask(0)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert len(set(pool.map(lambda _: nxrt.public_key(), range(8)))) == 1
    finally:
        os.umask(umask)
    [path] = folder.iterdir()
    assert is_private(folder) and is_private(path)
    secret = path.read_bytes()
    keys._create(path)  # As a process does that found no key a moment ago.
    monkeypatch.setenv("NXRT_CACHE_DIR", str(folder))
    store.clear()
    assert path.read_bytes() == secret


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: let_everyone("read", path), "other users can use"),
        (lambda path: path.write_text("cut"), "is damaged"),
    ],
)
def test_an_unusable_key_is_neither_used_nor_replaced(compiled, become, tmp_path, spoil, cause):
    spoil(path := become("author") / "signing-key")
    before = path.read_bytes()
    assert not runs_stored_code(compiled) and cause in reason(compiled, tmp_path)
    with pytest.raises(NxrtError, match=cause):
        nxrt.public_key()
    assert path.read_bytes() == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_key_may_be_saved_as_windows_saves_text(become, encoding):
    path, public = become("author") / "signing-key", nxrt.public_key()
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert nxrt.public_key() == public


def test_a_key_is_private_in_a_folder_that_is_not(become):
    (folder := become("author")).mkdir(parents=True)
    let_everyone("read", folder)
    assert nxrt.public_key() and is_private(folder / "signing-key")


def test_without_a_place_for_a_key_the_model_is_unsigned(become, tmp_path, caplog):
    become("homeless").parent.write_text("a file, which stops root too")
    compiled = models.embedded(DENSE, tmp_path)
    assert "not signed" in caplog.text and "NXRT_CONFIG_DIR" in caplog.text
    assert not runs_stored_code(compiled) and runs_stored_code(compiled, stored_code="use")
