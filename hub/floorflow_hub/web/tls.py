"""The TLS certificate: the one that the settings name, or else a self-signed one.

`cryptography` is imported on demand, since most hubs listen only on loopback.
"""

import ipaddress
import logging
import os
import socket
import ssl
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from floorflow_common.errors import InputError
from floorflow_common.filesystem import write_private_file
from floorflow_hub.core.settings import HubSettings

if TYPE_CHECKING:
    from cryptography import x509

log = logging.getLogger("floorflow.hub")

CERTIFICATE_FILE_NAME = "web.pem"
CERTIFICATE_LIFETIME = timedelta(days=820)  # Apple's devices accept at most 825 days.
RENEWAL_MARGIN = timedelta(days=90)


class ServerCertificate:
    """The certificate in use, which `refresh` replaces without closing the listener.

    It uses the real time, against which clients check the validity period.
    """

    def __init__(self, settings: HubSettings, config_directory: Path) -> None:
        """Load the certificate, or create a self-signed one. Raise InputError if it is invalid."""
        self._host = settings.web_host
        self._is_self_signed = not settings.certificate
        default_path = Path(settings.data, CERTIFICATE_FILE_NAME)
        self.certificate_path = config_directory / (settings.certificate or default_path)
        self.key_path = config_directory / (settings.certificate_key or default_path)
        self._loaded_content = b""
        self._load_if_changed()
        # OpenSSL calls this on every handshake, also for a client that sends no server name.
        self.listener_context = self._context
        self.listener_context.sni_callback = self._select_context

    @property
    def fingerprint(self) -> str:
        """The SHA-256 fingerprint, as browsers show it."""
        from cryptography.hazmat.primitives import hashes

        return self._certificate.fingerprint(hashes.SHA256()).hex()

    def refresh(self) -> str | None:
        """Renew a self-signed certificate when due, or load changed files. Return any problem."""
        try:
            self._load_if_changed()
        except InputError as error:
            return f"the previous certificate is in use: {error}"
        if (expiry_time := self._certificate.not_valid_after_utc) < datetime.now(UTC):
            return f"{self.certificate_path} expired on {expiry_time:%F}; renew it"
        return None

    def _select_context(
        self, connection: ssl.SSLSocket | ssl.SSLObject, _name: str | None, _context: object
    ) -> None:
        connection.context = self._context

    def _load_if_changed(self) -> None:
        """Load the files, unless they are loaded. On InputError, the context is not changed."""
        try:
            if self._is_self_signed:
                self._load_self_signed()
                return
            content = self.certificate_path.read_bytes() + self.key_path.read_bytes()
            if content != self._loaded_content:
                self._load_content(content, self.certificate_path, self.key_path)
        except (OSError, ValueError) as error:
            raise InputError(
                f"{self.certificate_path} and {self.key_path} are no certificate with its key "
                f"({getattr(error, 'strerror', error)}); give both as PEM files, with no passphrase"
            ) from None

    def _load_self_signed(self) -> None:
        """Keep or load a current certificate, or else create one."""
        path = self.certificate_path
        if self._loaded_content and _is_current(self._certificate, self._host):
            return
        with suppress(OSError, ValueError):
            if _is_current(_parse_certificate(content := path.read_bytes()), self._host):
                self._load_content(content, path, path)
                return
        content = _create_self_signed_pem(self._host)
        try:
            write_private_file(path, content)
        except OSError:  # The dashboard must also open on a disk that cannot be written.
            with os.fdopen(os.memfd_create(path.name), "wb", buffering=0) as file:
                file.write(content)
                memory_path = Path(f"/proc/self/fd/{file.fileno()}")
                self._load_content(content, memory_path, memory_path)
        else:
            self._load_content(content, path, path)
        log.info("the self-signed certificate is new; its fingerprint is %s", self.fingerprint)

    def _load_content(self, content: bytes, certificate_path: Path, key_path: Path) -> None:
        """Use the two files, whose bytes are `content`, for all later handshakes."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate_path, key_path, password="")
        self._certificate = _parse_certificate(content)
        self._context = context
        self._loaded_content = content


def _parse_certificate(content: bytes) -> x509.Certificate:
    """Return the first certificate in PEM `content`."""
    from cryptography import x509

    return x509.load_pem_x509_certificate(content)


def _list_subject_names(host: str) -> list[x509.GeneralName]:
    """Return this machine's names, and the address `host` unless it is a wildcard."""
    from cryptography import x509

    hostname = socket.gethostname()
    names: list[x509.GeneralName] = [x509.DNSName(hostname), x509.DNSName(f"{hostname}.local")]
    if not (address := ipaddress.ip_address(host)).is_unspecified:
        names.append(x509.IPAddress(address))
    return names


def _is_current(certificate: x509.Certificate, host: str) -> bool:
    """Return whether a self-signed certificate has the right names, and needs no renewal yet."""
    from cryptography import x509

    names = x509.SubjectAlternativeName(_list_subject_names(host))
    renewal_time = certificate.not_valid_after_utc - RENEWAL_MARGIN
    return (
        any(extension.value == names for extension in certificate.extensions)
        and certificate.not_valid_before_utc < datetime.now(UTC) < renewal_time
    )


def _create_self_signed_pem(host: str) -> bytes:
    """Return a new certificate, followed by its key."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    now = datetime.now(UTC)
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "floorflow hub")])
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + CERTIFICATE_LIFETIME)
        .add_extension(x509.SubjectAlternativeName(_list_subject_names(host)), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(
            x509.ExtendedKeyUsage([x509.oid.ExtendedKeyUsageOID.SERVER_AUTH]), critical=False
        )
        .sign(key, hashes.SHA256())
    )
    return certificate.public_bytes(serialization.Encoding.PEM) + key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
