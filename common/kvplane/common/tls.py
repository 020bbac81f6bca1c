"""Certificates for either end of a connection, checked before a server sees them."""

import ssl
from typing import NamedTuple, NoReturn

import grpc
import msgspec

from kvplane.common.errors import UserError
from kvplane.common.reading import read_bytes
from kvplane.common.watched import Watched


class Pems(NamedTuple):
    """In the order that `grpc.ssl_channel_credentials` takes them."""

    authorities: bytes | None
    key: bytes | None
    chain: bytes | None


class Tls(msgspec.Struct, frozen=True):
    """Paths, named as their flags are after `prefix`. With none, there is no TLS."""

    certfile: str | None = None
    keyfile: str | None = None  # by default the key is in `certfile`
    ca_certs: str | None = None
    cert_reqs: int = 0  # what a server asks of its clients: an ssl.VerifyMode
    prefix: str = "--ssl-"

    @property
    def paths(self) -> tuple[str | None, ...]:
        return self.certfile, self.keyfile, self.ca_certs

    @property
    def mutual(self) -> bool:
        return self.cert_reqs == ssl.CERT_REQUIRED

    def context(self) -> ssl.SSLContext:
        """A server's context, which has the files as they are now."""
        self._read()  # OpenSSL does not say which file it cannot open
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        if self.ca_certs:
            self._load_authorities(context, self.ca_certs, "ca-certs")
        if self.certfile:
            self._load_authorities(ssl.SSLContext(context.protocol), self.certfile, "certfile")
            self._load_key(context, self.certfile)
        return context

    def client_context(self) -> ssl.SSLContext:
        """Without `ca_certs`, it trusts the system's authorities."""
        self.context()  # it names the flag of a file that is wrong
        context = ssl.create_default_context(cafile=self.ca_certs)
        if self.certfile:
            self._load_key(context, self.certfile)
        return context

    def pems(self) -> Pems:
        self.context()  # gRPC takes any bytes, and then fails each handshake
        return self._read()

    def _read(self) -> Pems:
        def read(path: str | None, name: str) -> bytes | None:
            return read_bytes(path, self.prefix + name) if path else None

        chain = read(self.certfile, "certfile")
        return Pems(
            authorities=read(self.ca_certs, "ca-certs"),
            key=read(self.keyfile, "keyfile") or chain,
            chain=chain,
        )

    def _load_authorities(self, context: ssl.SSLContext, path: str, name: str) -> None:
        try:
            context.load_verify_locations(path)
        except OSError:
            raise UserError(
                f"{self.prefix}{name} {path} holds no certificate. Give a PEM file, with "
                "-----BEGIN CERTIFICATE-----."
            ) from None

    def _load_key(self, context: ssl.SSLContext, certfile: str) -> None:
        path = self.keyfile or certfile

        def no_password() -> NoReturn:
            raise UserError(f"The key in {path} has a password. Remove it with `openssl pkey`.")

        try:
            context.load_cert_chain(certfile, self.keyfile, no_password)
        except OSError as error:
            reason = getattr(error, "reason", None)
            cause = f" ({reason.lower().replace('_', ' ')})" if reason else ""
            raise UserError(
                f"{path} holds no usable private key for {certfile}{cause}. Give that "
                f"certificate's key, in PEM, as {self.prefix}keyfile."
            ) from None


def server_credentials(tls: Tls) -> grpc.ServerCredentials:
    def load() -> grpc.ServerCertificateConfiguration:
        authorities, key, chain = tls.pems()
        assert key is not None
        assert chain is not None
        return grpc.ssl_server_certificate_configuration([(key, chain)], authorities)

    watched = Watched(tls.paths, load)
    in_use = watched.value

    def replacement() -> grpc.ServerCertificateConfiguration | None:
        nonlocal in_use
        if (latest := watched.value) is in_use:
            return None
        in_use = latest
        return latest

    return grpc.dynamic_ssl_server_credentials(in_use, replacement, tls.mutual)  # type: ignore[arg-type]
