import datetime
import ipaddress
import ssl

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.e2e.doors import STATUS_ERRORS, doors


def self_signed(folder, address):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(days=1)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    certificate = builder.add_extension(names, critical=False).sign(key, hashes.SHA256())
    (folder / "certificate.pem").write_bytes(certificate.public_bytes(pem))
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / "key.pem").write_bytes(private)
    return folder / "certificate.pem", folder / "key.pem"


@pytest.mark.parametrize(
    ("address", "trusted", "works"),
    [("127.0.0.1", True, True), ("127.0.0.1", False, False), ("127.0.0.2", True, False)],
)
def test_a_backends_certificate_is_checked(boot, model, tmp_path, address, trusted, works):
    certificate, key = self_signed(tmp_path, address)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    model.use_tls(context)
    kernel = boot("[agents.one]", env={"SSL_CERT_FILE": str(certificate)} if trusted else {})
    client = doors(kernel, "one", max_retries=0)
    if works:
        assert [client.ask("chat", stream=stream).text for stream in (False, True)] == ["ok"] * 2
    else:
        with pytest.raises(STATUS_ERRORS, match=r"(?i)certificate"):
            client.ask("chat")
        assert model.requests == []
