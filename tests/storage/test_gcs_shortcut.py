"""The fast read path is as careful as Google's client, or else leaves the read to that client."""

import gzip
import ssl

import pytest
import requests
from google.auth.transport.requests import AuthorizedSession
from google.oauth2.credentials import Credentials

from beam_pipeline import storage
from beam_pipeline.storage.gcs_shortcut import Shortcut
from tests.support import cloud
from tests.support.fake_gcs import FakeGcs

NAME = "a b/../ü?#%2F+.jpg"


def read(server, name=NAME, **settings):
    session = AuthorizedSession(Credentials("token", quota_project_id="payer"))
    vars(session).update(settings)
    generation = server.buckets["bucket"][name].generation
    stored = Shortcut(session, server.url).read("bucket", name, generation)
    return stored and stored.data


def test_it_sends_the_name_and_the_credentials(fake_gcs):
    fake_gcs.put("bucket", NAME, b"image")

    assert read(fake_gcs) == b"image"
    assert fake_gcs.last_headers["authorization"] == "Bearer token"
    assert fake_gcs.last_headers["x-goog-user-project"] == "payer"


def test_it_never_goes_round_a_proxy(fake_gcs):
    fake_gcs.put("bucket", NAME, b"image")

    assert read(fake_gcs, proxies={"http": fake_gcs.url}) is None
    assert fake_gcs.requests == []


def test_it_checks_the_certificate(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    subject = ["-subj", "/CN=fake", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", key, "-out", certificate]
    cloud.run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with FakeGcs(tls=tls) as server:
        server.put("bucket", NAME, b"image")

        assert read(server, verify=True) is None
        assert read(server, verify=requests.certs.where()) is None
        assert server.requests == []
        assert read(server, verify=str(certificate)) == b"image"


def test_it_takes_no_body_that_differs_from_its_checksum(fake_gcs):
    fake_gcs.put("bucket", NAME, b"image")
    objects = fake_gcs.buckets["bucket"]
    objects[NAME] = objects[NAME]._replace(data=b"imagf")

    assert read(fake_gcs) is None


@pytest.mark.parametrize("encoding", [None, "gzip"])
def test_a_read_is_one_request(fake_gcs, encoding):
    fake_gcs.put("bucket", NAME, gzip.compress(b"image") if encoding else b"image", encoding)
    version = storage.stat(f"gs://bucket/{NAME}").version
    fake_gcs.requests.clear()

    assert storage.read(f"gs://bucket/{NAME}", version=version) == b"image"
    assert len(fake_gcs.requests) == 1


def test_it_pauses_during_a_burst_of_429s_and_comes_back(fake_gcs):
    fake_gcs.put("bucket", NAME, b"image")
    shortcut = Shortcut(AuthorizedSession(Credentials("token")), fake_gcs.url)
    arguments = "bucket", NAME, fake_gcs.buckets["bucket"][NAME].generation

    fake_gcs.fault = lambda request: 429
    assert not any(shortcut.read(*arguments) for _ in range(420))
    assert len(fake_gcs.requests) == 20 + 20
    fake_gcs.fault = None
    assert [shortcut.read(*arguments) for _ in range(40)][20:] == [(b"image", None)] * 20
