"""Key files, token files and certificates: what they may hold, and what a mistake gets."""

import json

import pytest
from cryptography.hazmat.primitives import serialization

from kvplane.app.cli import main
from kvplane.app.settings.key_file import node_authenticator, read_keyring
from kvplane.common import watched
from kvplane.common.errors import UserError
from kvplane.dataplane.frontend.auth.credentials import Keyring, Rights, digest
from support.certificates import Authority

SECRET = "sk-hush-7391"


def test_a_key_file_gives_each_proof_its_rights(tmp_path):
    entries = [
        {"key": "a", "tenant": "acme", "best_class": "batch"},
        {"Key-SHA256": digest("b").upper(), "tenant": " Müller ", "bestClass": 0},
        {"certificate": "spiffe://gateway", "gateway": True},
    ]
    path = tmp_path / "keys.json"
    path.write_text(json.dumps({"keys": entries}, indent=1).replace("\n", "\r\n"), "utf-8-sig")
    by_key = {"a": Rights("acme", "batch"), "b": Rights("Müller", "0"), "c": Rights("default")}
    assert read_keyring(str(path), ["a", "c"]) == Keyring(
        {digest(key): rights for key, rights in by_key.items()},
        {"spiffe://gateway": Rights("", gateway=True)},
    )


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("SECRET", "line 1, column 1"),
        ('{"SECRET": "acme"}', "a list of keys"),
        ('{"SECRET": "a", "SECRET": "b"}', "stands twice"),
        ('["SECRET"]', "a JSON object"),
        ('[\n{"SECRET": "acme"}]', "entry 1: a field has an unknown name"),
        ('[{"key": ["SECRET"], "tenant": "a"}]', "in quotes"),
        ('[{"key": 7391, "tenant": "a"}]', "in quotes"),
        ('[{"key": "", "tenant": "a"}]', "printable ASCII"),
        ('[{"key": "Bearer SECRET", "tenant": "a"}]', "no spaces"),
        ('[{"key_sha256": "SECRET", "tenant": "a"}]', "64 hex digits"),
        ('[{"tenant": "a"}]', "exactly one"),
        ('[{"key": "SECRET", "certificate": "c", "tenant": "a"}]', "exactly one"),
        ('[{"key": "SECRET"}]', "either a tenant"),
        ('[{"key": "SECRET", "tenant": "a", "gateway": true}]', "either a tenant"),
        ('[{"key": "SECRET", "tenant": "a\\nb"}]', "control character"),
        ('[{"key": "SECRET", "tenant": "a", "best_class": 1e12}]', "best_class is"),
        ('[{"key": "SECRET", "tenant": "a"}, {"key": "SECRET", "tenant": "b"}]', "entry 2"),
    ],
)
def test_a_bad_key_file_is_refused_and_no_key_is_quoted(tmp_path, text, complaint):
    path = tmp_path / "keys.json"
    path.write_text(text.replace("SECRET", SECRET))
    with pytest.raises(UserError, match=complaint) as refusal:
        read_keyring(str(path))
    assert "7391" not in str(refusal.value).replace(str(path), "")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    authority = Authority(folder)
    pair = authority.issue("a")
    authority.issue("b")
    key = serialization.load_pem_private_key(pair.keyfile.read_bytes(), None)
    locked = serialization.BestAvailableEncryption(b"password")
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (folder / "locked.key").write_bytes(key.private_bytes(pem, pkcs8, locked))
    (folder / "both.pem").write_bytes(pair.keyfile.read_bytes() + pair.certfile.read_bytes())
    (folder / "empty").write_text("\n")
    (folder / "spaced").write_text(f"Bearer {SECRET}")
    return folder


def check(flags):
    argv = ["node", "model", "--scheduler", "127.0.0.1:1", *flags.split()]
    settings = main.parse(argv)
    node_authenticator(settings.security)
    settings.login.to_access()


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--ssl-keyfile a.key", "--ssl-keyfile has no effect without --ssl-certfile"),
        ("--ssl-certfile both.pem --ssl-cert-reqs 2", "without --ssl-ca-certs"),
        ("--ssl-certfile gone", "Cannot read --ssl-certfile gone: No such file"),
        ("--ssl-certfile a.key --ssl-keyfile a.crt", "a.key holds no certificate"),
        ("--ssl-certfile a.crt", "a.crt holds no usable private key"),
        ("--ssl-certfile a.crt --ssl-keyfile b.key", "key values mismatch"),
        ("--ssl-certfile a.crt --ssl-keyfile locked.key", "has a password"),
        ("--ssl-certfile both.pem --ssl-ca-certs empty", "--ssl-ca-certs empty holds no"),
        ("--scheduler-certfile both.pem", "without --scheduler-ca-certs"),
        ("--scheduler-ca-certs empty", "--scheduler-ca-certs empty holds no"),
        ("--scheduler-token-file empty", "a token on each line"),
        ("--scheduler-token-file spaced", "no spaces"),
        ("--api-key-file=", "the path is empty"),
        ("--ssl-certfile=", "the path is empty"),
        ("--scheduler-token-file=", "the path is empty"),
        ("--api-key-file gone", "Cannot read gone"),
        (f"--api-key {SECRET}é", "outside ASCII"),
        ("--trusted-grpc-gateways 10.0.0.1/8", "host bits set"),
    ],
)
def test_a_mistake_in_the_flags_names_its_cause(folder, monkeypatch, flags, complaint):
    monkeypatch.chdir(folder)
    with pytest.raises(UserError, match=complaint) as refusal:
        check(flags)
    assert SECRET not in str(refusal.value)


def test_a_file_that_turns_bad_leaves_the_last_good_value(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(watched, "LOOK_EVERY_S", 0)
    path = tmp_path / "keys.json"
    path.write_text('[{"key": "a", "tenant": "acme"}]')
    keyring = watched.Watched([str(path)], lambda: read_keyring(str(path)))
    for spoil in (lambda: path.write_text('[{"key":'), path.unlink):
        spoil()
        assert [*keyring.value.by_digest, *keyring.value.by_digest] == [digest("a")] * 2
    assert caplog.text.count("stays in use") == 2
    path.write_text("[]")
    assert keyring.value == Keyring()
