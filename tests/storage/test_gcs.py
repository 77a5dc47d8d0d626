"""Tests what is particular to GCS: slow links, refused requests and requester-pays buckets."""

import itertools
import random

import pytest
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import RefreshError

import beam_pipeline
from beam_pipeline import storage
from beam_pipeline.errors import StorageError
from beam_pipeline.storage import gcs
from tests.support.fake_gcs import LOST_RESPONSE, RESET
from tests.support.images import encoded, photo

MIB = 2**20
PATH = "gs://bucket/file"


@pytest.fixture(autouse=True)
def _impatient(fake_bucket, monkeypatch):
    monkeypatch.setattr(gcs, "RETRY", gcs.RETRY.with_delay(0.001, 0.01).with_timeout(5))


@pytest.mark.parametrize("fault", [RESET, LOST_RESPONSE, 503])
def test_an_upload_gets_through_a_link_that_fails_every_20_mib(fake_gcs, fault):
    data, failures = random.Random(0).randbytes(MIB) * 30, itertools.count(1)
    due = next(failures)

    def flaky(request):
        nonlocal due
        if fake_gcs.bytes_received > due * 20 * MIB:
            due = next(failures)
            return fault
        return None

    fake_gcs.fault = flaky
    storage.write(PATH, data)

    assert fake_gcs.buckets["bucket"]["file"].data == data
    assert 30 * MIB < fake_gcs.bytes_received < 39 * MIB


@pytest.mark.slow
def test_a_request_may_take_longer_than_the_timeout_while_bytes_flow(fake_gcs, monkeypatch):
    # The upload must be large, because a loopback socket buffers megabytes by itself.
    monkeypatch.setattr(gcs, "_UPLOAD_CHUNK", size := 64 * MIB)
    monkeypatch.setattr(gcs, "_SECONDS_OF_SILENCE", 0.6)
    fake_gcs.upload_rate = size

    storage.write(PATH, bytes(size))

    assert storage.stat(PATH).size == size


@pytest.mark.parametrize(
    ("status", "reason", "fix"),
    [
        (403, "Provided scope(s) are not authorized", "--scopes cloud-platform"),
        (403, "me@p.test does not have storage.objects.get access", "Give .*objectViewer"),
        (403, "me@p.test does not have serviceusage.services.use access", "UsageConsumer"),
        (403, "The billing account for the owning project is disabled", "Turn on billing"),
        (403, "Request is prohibited by organization's policy", "perimeter"),
        (403, "Object 'file' is subject to bucket's retention policy", "without retention"),
        (403, "Not from this address", "If the account lacks a role"),
        (400, "The specified object name is not valid", "refuses the request itself"),
        (429, "Slow down", "again once the service answers"),
    ],
)
def test_a_refusal_has_its_reason_and_its_own_fix(fake_gcs, monkeypatch, status, reason, fix):
    monkeypatch.setattr(gcs, "RETRY", gcs.RETRY.with_timeout(0.001))
    fake_gcs.fault = lambda request: (status, reason)

    for call in (storage.read, storage.children, storage.delete, lambda p: storage.write(p, b"")):
        with pytest.raises(StorageError, match=fix) as caught:
            call(PATH)
        cause, advice = caught.value.message.split("\n")
        assert PATH in cause and reason in cause and "http" not in cause
        assert ("once the service answers" in advice) == (status == 429)
        assert ("roles/storage" in advice) == ("role" in fix or "objectViewer" in fix)


def test_credentials_that_are_refused_say_why(fake_gcs, monkeypatch):
    def expired(*_):
        raise RefreshError("invalid_grant: Token has been expired or revoked.", {})

    monkeypatch.setattr(AnonymousCredentials, "before_request", expired)
    with pytest.raises(StorageError, match=r"expired or revoked\.\nRun `gcloud auth"):
        storage.read(PATH)


def test_a_requester_pays_bucket_is_converted_and_read(fake_gcs, cli, monkeypatch):
    for number in range(3):
        fake_gcs.put("bucket", f"in/cat/{number}.jpg", encoded(photo(number)))
    fake_gcs.payers["bucket"] = set()
    refused = cli("inspect", output := "gs://bucket/out")
    assert refused.returncode == 1 and "SHARDWRIGHT_BILLING_PROJECT=PROJECT" in refused.stderr

    monkeypatch.setenv("SHARDWRIGHT_BILLING_PROJECT", "payer")
    assert cli("convert", "gs://bucket/in", output).returncode == 0
    assert [request.name for request in fake_gcs.requests].count("in/cat/1.jpg") == 1
    assert cli("verify", output).stdout.startswith("OK: 3 records")
    assert beam_pipeline.open_dataset(output, "train")["cat/1.jpg"]["label"] == 0
    storage.write(PATH, bytes(9 * MIB))
    assert fake_gcs.payers["bucket"] == {"payer"}


def test_a_copy_too_slow_for_one_request_takes_several(fake_gcs, fake_bucket):
    fake_bucket.put("large", data := bytes(range(250)))
    fake_gcs.bytes_per_copy = 100
    source = f"{fake_bucket.url}/large"

    storage.promote(source, f"{fake_bucket.url}/promoted")
    storage.link(source, f"{fake_bucket.url}/linked", storage.stat(source).version)

    assert fake_bucket.get("promoted") == fake_bucket.get("linked") == data
