"""The user's Ed25519 key, which signs compiled models, and the keys that this process trusts."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from nxrt.errors import NxrtError
from nxrt.system.files import config_folder, open_shared, write_atomically
from nxrt.system.permissions import make_private_folder, others_have_access

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

TRUSTED_KEYS = "NXRT_TRUSTED_KEYS"
_FILE_NAME = "signing-key"
_BETWEEN_KEYS = r'[\s,;"\ufeff]+'
"""cmd.exe keeps quotes in a variable, and a file that Notepad saved begins with a mark."""


def private_key() -> Ed25519PrivateKey:
    """The user's key, created on first use. Raises `NxrtError` if it cannot be read or made."""
    try:
        path = config_folder() / _FILE_NAME
        if not path.exists():
            _create(path)
        return _read(path)
    except OSError as error:
        raise NxrtError(
            f"nxrt has no signing key ({error}): set NXRT_CONFIG_DIR to a writable folder"
        ) from None


def public_text(key: Ed25519PrivateKey) -> str:
    return key.public_key().public_bytes_raw().hex()


def _create(path: Path) -> None:
    make_private_folder(path.parent)
    write_atomically(path, f"{os.urandom(32).hex()}\n".encode(), once=True)


def _read(path: Path) -> Ed25519PrivateKey:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    with open_shared(path) as file:
        is_exposed, content = others_have_access(file.fileno()), file.read(512)
    if is_exposed:
        raise NxrtError(
            f"other users can use the signing key {path}: own it, and let nobody else open it"
        )
    try:
        text = content.decode(json.detect_encoding(content))  # PowerShell writes UTF-16.
        return Ed25519PrivateKey.from_private_bytes(bytes.fromhex(text))
    except ValueError:
        raise NxrtError(f"the signing key {path} is damaged: restore it, or delete it") from None


def distrust(public: str) -> str | None:
    """Why this process does not trust a public key, if it does not. No key is made."""
    if public in re.split(_BETWEEN_KEYS, os.environ.get(TRUSTED_KEYS, "").lower()):
        return None
    try:
        if public == public_text(_read(config_folder() / _FILE_NAME)):
            return None
    except FileNotFoundError:
        pass
    except (NxrtError, OSError) as error:
        return f"is not in {TRUSTED_KEYS}, and yours is unusable ({error})"
    return f"is neither yours nor in {TRUSTED_KEYS}"


def is_signed(message: bytes, signature: str, public: str) -> bool:
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    try:
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(public))
        key.verify(bytes.fromhex(signature), message)
    except (InvalidSignature, ValueError):
        return False
    return True
