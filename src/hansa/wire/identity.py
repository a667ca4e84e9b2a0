"""A party's identity: its key, its certificate, and the one authority that it trusts."""

import os
import ssl
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from hansa.errors import InputError
from hansa.files import PathLike
from hansa.wire import certificates
from hansa.wire import identity_files as files
from hansa.wire.authority import provision
from hansa.wire.certificates import CertificateError, PrivateKey, PublicKey, Role

__all__ = ["CertificateError", "Identity", "provision", "throwaway_identities"]

_ECDSA = ec.ECDSA(hashes.SHA256())
_SIGNED = b"hansa signature 1\0"  # so that no signature of ours can pass for one in a TLS handshake


class _Peer(NamedTuple):
    name: str
    key: PublicKey
    certificate: x509.Certificate


class Identity:
    """The hub or a site, as its folder of keys describes it."""

    def __init__(self, folder: Path, key: PrivateKey, own: x509.Certificate, root: x509.Certificate) -> None:
        certificates.require_issued_by(own, root)
        certificates.require_current(root)
        certificates.require_current(own)
        if (role := certificates.role_in(own)) is None or own.public_key() != key.public_key():
            raise CertificateError("the certificate does not belong to the key beside it")
        self.folder = folder
        self.name: str = certificates.name_in(own)
        self.role: Role = role
        self.hosts: list[str] = certificates.hosts_in(own)
        self.certificate: bytes = certificates.der(own)
        self.federation: str = certificates.fingerprint(root)
        self._key, self._root = key, certificates.der(root)
        self._roster_stamp: tuple[int, ...] | None = None
        self._roster_entries: dict[bytes, files.Entry] = {}

    @classmethod
    def load(cls, folder: PathLike) -> Self:
        """Reads one party's folder of keys, as `provision` writes it."""
        folder = Path(folder)
        if not (folder / files.CERTIFICATE).is_file():
            raise InputError(_why_no_identity(folder))
        files.read_document(folder / files.REQUEST, files.Request)  # refuses a later layout
        key = files.read_key(folder / files.KEY)
        own, root = (files.read_certificate(folder / name) for name in (files.CERTIFICATE, files.ROOT))
        try:
            identity = cls(folder, key, own, root)
        except CertificateError as error:
            raise CertificateError(f"{folder}: {error}") from None
        if identity.role == "hub":
            identity._roster()
        return identity

    def server_context(self) -> ssl.SSLContext:
        """Serves the federation's sites only. TLS knows nothing of revocation: call `admit` on each request too."""
        self._require_role("hub")
        context = self._context(ssl.PROTOCOL_TLS_SERVER)
        context.num_tickets = 0  # Every connection shows its certificate.
        return context

    def client_context(self) -> ssl.SSLContext:
        """Connects to the federation's hub only, and checks its host name."""
        self._require_role("site")
        context = self._context(ssl.PROTOCOL_TLS_CLIENT)
        context.hostname_checks_common_name = False
        return context

    def sites(self) -> list[str]:
        """Lists the sites that have not been revoked."""
        return sorted({entry.name for entry in self._roster().values() if not entry.revoked})

    def admit(self, certificate: bytes | None) -> str:
        """Names the site that presented this DER certificate, or raises a CertificateError that says why not."""
        if not certificate:
            raise CertificateError("no certificate was presented")
        name = self._peer(certificate).name
        if (entry := self._roster().get(certificate)) is None:
            raise CertificateError(f"the certificate of {name!r} is not on the hub's roster; give the hub the latest")
        if entry.revoked:
            raise CertificateError(f"the certificate of {name!r} has been revoked")
        return name

    def sign(self, message: bytes) -> bytes:
        return self._key.sign(_SIGNED + message, _ECDSA)

    def verify(self, certificate: bytes, signature: bytes, message: bytes) -> str:
        """Names the site that signed a message, or raises a CertificateError.

        Only the hub has the roster, so a revoked site's signature is good here until its certificate expires.
        """
        peer = self._peer(certificate)
        try:
            peer.key.verify(signature, _SIGNED + message, _ECDSA)
        except InvalidSignature:
            raise CertificateError(f"{peer.name!r} did not sign this message") from None
        return peer.name

    def _peer(self, certificate: bytes) -> _Peer:
        peer = _site_certified(certificate, self._root)
        certificates.require_current(peer.certificate)
        return peer

    def _roster(self) -> dict[bytes, files.Entry]:
        """Gives the sites' entries by certificate, as the file has them now. A damaged file admits nobody."""
        self._require_role("hub")
        path = self.folder / files.ROSTER
        if (stamp := _stamp(path)) is None or stamp != self._roster_stamp:
            roster = files.read_document(path, files.Roster)
            if roster.authority != self.federation:
                raise InputError(f"{path} is the roster of another federation")
            self._roster_entries = {each.certificate: each for each in roster.entries if each.name != certificates.HUB}
            self._roster_stamp = stamp
        return self._roster_entries

    def _context(self, protocol: int) -> ssl.SSLContext:
        context = ssl.SSLContext(protocol)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.verify_mode = ssl.CERT_REQUIRED
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        context.load_verify_locations(cadata=self._root)
        context.load_cert_chain(self.folder / files.CERTIFICATE, self.folder / files.KEY)
        return context

    def _require_role(self, role: Role) -> None:
        if self.role != role:
            holder = "the hub" if self.role == "hub" else f"the site {self.name!r}"
            raise InputError(f"{self.folder} holds the identity of {holder}; this needs a {role}'s")


def throwaway_identities(sites: Iterable[str]) -> dict[str, Identity]:
    """Makes a federation in memory, "hub" included, for a simulation. Without files, it can only sign and verify."""
    root_key, days = certificates.new_key(), 365
    root = certificates.new_root(root_key, days)

    def member(name: str) -> Identity:
        key, hosts = certificates.new_key(), certificates.addresses("localhost") if name == certificates.HUB else None
        own = certificates.issue(root, root_key, name, key.public_key(), hosts, days)
        return Identity(Path(os.devnull), key, own, root)

    return {name: member(name) for name in (certificates.HUB, *sites)}


@lru_cache(maxsize=4096)
def _site_certified(certificate: bytes, root: bytes) -> _Peer:
    """Checks what cannot change about a site's certificate, once for all the identities in a process."""
    parsed = certificates.parse(certificate)
    certificates.require_issued_by(parsed, certificates.parse(root))
    if certificates.role_in(parsed) != "site":
        raise CertificateError(f"the certificate of {certificates.name_in(parsed)!r} is not a site's")
    return _Peer(certificates.name_in(parsed), certificates.key_in(parsed), parsed)


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _why_no_identity(folder: Path) -> str:
    if not folder.is_dir():
        return f"there is no folder {folder}; `hansa provision` makes identities"
    if (folder / files.REQUEST).exists():
        return f"{folder} has a key but no certificate yet; install the authority's answer to its request"
    if (folder / files.KEY).exists() and (folder / files.ROSTER).exists():
        return f"{folder} holds the authority, which only signs certificates; name the hub's folder or a site's"
    if inside := sorted(path.parent for path in folder.glob(f"*/{files.CERTIFICATE}")):
        return f"{folder} is not an identity, but holds some; name one of them, such as {inside[0]}"
    return f"{folder} holds no identity; `hansa provision` makes them"
