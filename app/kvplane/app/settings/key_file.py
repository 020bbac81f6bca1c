"""A node's authenticator, from its flags and its key file. No message here may quote a key."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec

from kvplane.app.settings.security import NodeSecurity
from kvplane.common import reading
from kvplane.common.access import SECRET, Access
from kvplane.common.errors import UserError
from kvplane.common.watched import Watched
from kvplane.contract.bounds import Priority
from kvplane.dataplane.frontend.auth.credentials import Authenticator, Keyring, Rights, digest

_EXAMPLE = '[{"key": "SECRET", "tenant": "acme", "best_class": "standard"}]'
_NO_FLEET = Access()
_PROOFS = "key", "key_sha256", "certificate"

_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]


class _Entry(msgspec.Struct):
    key: Any = None  # these two are checked by hand, since msgspec's refusal would be quoted
    key_sha256: Any = None
    certificate: _Name | None = None
    tenant: _Name | None = None
    best_class: _Name | Priority | None = None
    gateway: bool = False


def node_authenticator(security: NodeSecurity, fleet: Access = _NO_FLEET) -> Authenticator:
    """It reads the certificates too, so that a mistake in any of the files shows at once."""
    tls = security.to_tls()
    tls.context()
    keys = security.api_key
    path = security.api_key_file
    if not all(map(SECRET.fullmatch, keys)):
        raise UserError("An --api-key is empty, or has a space or a character outside ASCII.")
    keyring = Watched([path], lambda: read_keyring(path, keys)) if keys or path else None
    return Authenticator(
        keyring=keyring,
        needs_certificate=tls.mutual,
        grpc_gateways=security.trusted_grpc_gateways,
        fleet=fleet,
    )


def read_keyring(path: str | None, plain_keys: Sequence[str] = ()) -> Keyring:
    """A key that is both in the file and among `plain_keys` has the file's rights."""
    by_digest: dict[str, Rights] = {}
    by_certificate: dict[str, Rights] = {}
    for number, value in enumerate(_entries(Path(path)) if path else (), 1):
        place = f"{path}, entry {number}"
        entry = reading.convert(value, _Entry, place, "field", secret=True)
        proof = _proof(entry, place)
        table = by_certificate if entry.certificate else by_digest
        if proof in table:
            raise UserError(f"{place}: an earlier entry has this key or certificate. Keep one.")
        table[proof] = _rights(entry, place)
    return Keyring({digest(key): Rights() for key in plain_keys} | by_digest, by_certificate)


def _entries(path: Path) -> list[Any]:
    entries = reading.unwrapped(reading.read_json(path, secret=True), "keys")
    if not isinstance(entries, list):
        raise UserError(f"{path}: this should be a list of keys, like {_EXAMPLE}.")
    return entries


def _proof(entry: _Entry, place: str) -> str:
    if sum(getattr(entry, name) is not None for name in _PROOFS) != 1:
        raise UserError(f"{place}: give exactly one of {', '.join(_PROOFS)}.")
    if entry.certificate:
        return entry.certificate
    if entry.key is not None:
        if not (isinstance(entry.key, str) and SECRET.fullmatch(entry.key)):
            raise UserError(f"{place}: key should be printable ASCII with no spaces, in quotes.")
        return digest(entry.key)
    if not (
        isinstance(entry.key_sha256, str) and re.fullmatch(r"[0-9a-fA-F]{64}", entry.key_sha256)
    ):
        raise UserError(f"{place}: key_sha256 should be 64 hex digits, as `sha256sum` prints them.")
    return entry.key_sha256.lower()


def _rights(entry: _Entry, place: str) -> Rights:
    if entry.gateway == bool(entry.tenant):
        raise UserError(f'{place}: give either a tenant, or "gateway": true to speak for any.')
    tenant = entry.tenant or ""
    best_class = "" if entry.best_class is None else entry.best_class
    if not f"{tenant}{best_class}".isprintable():
        raise UserError(f"{place}: tenant or best_class has a control character. Remove it.")
    return Rights(tenant=tenant, best_class=str(best_class), gateway=entry.gateway)
