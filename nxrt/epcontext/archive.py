"""The container: a header, a body of aligned blobs, and a JSON index."""

from __future__ import annotations

import contextlib
import hashlib
import json
import struct
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import blake3
import numpy as np

from nxrt.dtypes import Array
from nxrt.errors import NxrtError

FORMAT = 1
MAGIC = b"NXRTCTX\0"
ALIGNMENT = 64
CHUNK_BYTES = 16 << 20

_PREAMBLE = struct.Struct("<8sQQQ")
"""The magic, the format, and the sizes of the body and the index. A SHA-256 follows."""
_HEADER_BYTES = _PREAMBLE.size + 32

Span = list[int]
"""A blob's offset in the body and its size."""


def damaged(cause: str) -> NxrtError:
    return NxrtError(
        f"the compiled model is damaged: {cause}. Copy it again, or compile the source model again"
    )


def newer_format(number: int) -> str:
    return (
        f"it has format {number}, and this release of nxrt reads up to format {FORMAT}. "
        "Upgrade nxrt, or compile the source model with this release"
    )


@contextlib.contextmanager
def parsing(part: str) -> Iterator[None]:
    """Turns a parsing error into a "damaged" one: a valid checksum does not mean valid data."""
    try:
        yield
    except (
        ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError
    ) as error:  # fmt: skip
        raise damaged(f"{part} is malformed ({type(error).__name__}: {error})") from None


def bytes_of(content: Array | bytes) -> memoryview:
    if isinstance(content, bytes):
        return memoryview(content)
    return np.ascontiguousarray(content).reshape(-1).view(np.uint8).data


def to_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def _digest(body: blake3.blake3, index: Mapping[str, Any]) -> str:
    """What a signature covers: the body, and the index less the signature and the CRCs."""
    rest = {key: index[key] for key in index if key not in ("info", "crc32")}
    return blake3.blake3(body.digest() + to_json(rest)).hexdigest()


class Writer:
    """Streams blobs into a file. Equal blobs are written once."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, 0
        self._spans: dict[bytes, Span] = {}
        self._sizes: set[int] = set()
        self._checksums: list[int] = []
        self._body = blake3.blake3()
        file.write(bytes(_HEADER_BYTES))

    def find(self, content: Array) -> Span | None:
        if content.nbytes not in self._sizes:
            return None
        return self._spans.get(hashlib.sha256(bytes_of(content)).digest())

    def add(self, content: Array | bytes) -> Span:
        data = bytes_of(content)
        key = hashlib.sha256(data).digest()
        if key not in self._spans:
            self._spans[key] = [self._size, len(data)]
            self._sizes.add(len(data))
            self._write(data)
            self._write(memoryview(bytes(-len(data) % ALIGNMENT)))
        return self._spans[key]

    def _write(self, data: memoryview) -> None:
        while data:
            if self._size % CHUNK_BYTES == 0:
                self._checksums.append(0)
            room = CHUNK_BYTES - self._size % CHUNK_BYTES
            piece, data = data[:room], data[room:]
            self._file.write(piece)
            self._checksums[-1] = zlib.crc32(piece, self._checksums[-1])
            self._body.update(piece)
            self._size += len(piece)

    def digest(self, index: Mapping[str, Any]) -> str:
        """`Archive.digest`, once the last blob is added."""
        return _digest(self._body, index)

    def finish(self, index: Mapping[str, Any]) -> str:
        """Writes the index and the header. Gives their SHA-256, the archive's `identity`."""
        text = to_json({**index, "crc32": self._checksums})
        preamble = _PREAMBLE.pack(MAGIC, FORMAT, self._size, len(text))
        digest = hashlib.sha256(preamble + text)
        self._file.write(text)
        self._file.seek(0)
        self._file.write(preamble + digest.digest())
        return digest.hexdigest()


class Archive:
    """Reads an archive in place: blobs are views of `content`, which must be aligned."""

    def __init__(self, content: Array) -> None:
        header = content[:_HEADER_BYTES].tobytes()
        if not MAGIC.startswith(header[: len(MAGIC)]):
            raise damaged("its data does not begin as nxrt's does")
        if len(header) < _HEADER_BYTES:
            raise damaged(f"it is truncated to {len(header)} bytes")
        _, number, body_bytes, index_bytes = _PREAMBLE.unpack_from(header)
        if number > FORMAT:
            raise NxrtError(f"the compiled model is unsupported: {newer_format(number)}")
        body_end = _HEADER_BYTES + body_bytes
        if content.size != (expected := body_end + index_bytes):
            verb = "is truncated to" if content.size < expected else "has grown to"
            raise damaged(f"it {verb} {content.size:,} bytes, from {expected:,}")
        text = content[body_end:].tobytes()
        digest = hashlib.sha256(header[: _PREAMBLE.size] + text)
        if digest.digest() != header[_PREAMBLE.size :]:
            raise damaged("its index fails its checksum")
        self.identity = digest.hexdigest()
        self._body = content[_HEADER_BYTES:body_end]
        with parsing("its index"):
            self.index: dict[str, Any] = json.loads(text)

    def check_body(self) -> None:
        """Checks the CRC of each chunk, which detects damage but not tampering."""
        starts = range(0, self._body.size, CHUNK_BYTES)
        found = [zlib.crc32(self._body[start : start + CHUNK_BYTES].data) for start in starts]
        if found != self.index["crc32"]:
            raise damaged("its weights or code fail their checksum")

    def digest(self) -> str:
        """The hash that is signed. BLAKE3 is as fast as the CRCs, and SHA-256 is far slower."""
        return _digest(blake3.blake3(self._body.data), self.index)

    def blob(self, span: Span) -> Array:
        offset, size = span
        if offset < 0 or offset % ALIGNMENT or not 0 <= size <= self._body.size - offset:
            raise ValueError(f"the blob at {span} is not in the body")
        return self._body[offset : offset + size]

    def json(self, span: Span) -> Any:
        return json.loads(self.blob(span).tobytes())
