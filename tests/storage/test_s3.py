"""Tests what is particular to S3. `test_contract` and `tests/reliability` cover the rest."""

import random
import re
import subprocess
import sys
from datetime import timedelta

import pytest

import beam_pipeline
from beam_pipeline import storage
from beam_pipeline.errors import AlreadyExistsError, ChangedError, DeniedError, StorageError
from beam_pipeline.storage import s3, s3_clients
from tests.support.images import draw_folders, write
from tests.support.records import published


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Points HOME to an empty folder, so that no test reads the real ~/.aws."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def signatures(s3_server, s3_bucket, monkeypatch):
    """Removes the keys and region from the environment, and collects the Authorization headers."""
    s3_bucket.put("folder/file", b"1")
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "REGION", "DEFAULT_REGION"):
        monkeypatch.delenv(f"AWS_{name}")
    seen = []
    s3_server.fault = lambda request: seen.append(request.get("HTTP_AUTHORIZATION"))
    return seen


def list_and_read(folder):
    return [storage.read(f"{folder}/{entry.name}") for entry in storage.walk(folder)]


@pytest.mark.slow
def test_a_set_is_converted_updated_and_read_there(s3_bucket, tmp_path):
    source = draw_folders(tmp_path / "in", {"cat": 3, "dog": 3})
    s3_bucket.restore("in", published(source) | {"cat/": b"", "": b""})
    beam_pipeline.convert(f"{s3_bucket.url}/in", output := f"{s3_bucket.url}/out", image_size=16)
    beam_pipeline.convert(source, tmp_path / "out", image_size=16)
    shard = "train-00000-of-00001.tfrecord"
    assert s3_bucket.files("out")[shard] == published(tmp_path / "out")[shard]
    s3_bucket.put("in/dog/copy.jpg", published(source)["cat/000.jpg"])
    assert beam_pipeline.update(output).changes.added == 1
    assert beam_pipeline.open_dataset(output, "train")["dog/copy.jpg"]["label"] == 1


@pytest.mark.slow
def test_a_file_that_is_replaced_by_the_same_bytes_is_not_deleted_later(s3_bucket, tmp_path, cli):
    source, output = draw_folders(tmp_path / "in", {"cat": 2, "dog": 2}), f"{s3_bucket.url}/out"
    beam_pipeline.convert(source, output)
    beam_pipeline.convert(source, output, index=True, overwrite=True)
    assert "up to date" in cli("convert", source, output, "--index").stderr
    assert cli("verify", output).returncode == 0


def test_a_large_file_is_created_only_if_absent(s3_bucket):
    first, second, data = f"{s3_bucket.url}/a/first", f"{s3_bucket.url}/a/second", bytes(9 * 2**20)
    storage.write(first, data)
    storage.write(second, b"taken")
    with pytest.raises(AlreadyExistsError):
        storage.write(second, data)
    with pytest.raises(AlreadyExistsError):
        storage.promote(first, second)
    assert s3_bucket.files("a")["second"] == b"taken"


@pytest.fixture
def too_large(s3_server, s3_bucket, monkeypatch):
    """Uploads `a/large`, which is too large to copy in one request, and returns its bytes."""
    s3_server.limit_copies(8 * 2**20)
    monkeypatch.setattr(s3, "_LARGEST_COPY", 8 * 2**20)
    monkeypatch.setattr(s3, "_COPY_PART_BYTES", 5 * 2**20)
    s3_bucket.put("a/large", data := random.Random(0).randbytes(11 * 2**20))
    return data


def test_a_file_too_large_for_one_copy_is_copied_in_parts(s3_bucket, too_large):
    source = f"{s3_bucket.url}/a/large"

    storage.promote(source, f"{s3_bucket.url}/b/promoted")
    storage.link(source, f"{s3_bucket.url}/b/linked", storage.stat(source).version)

    assert s3_bucket.files("b") == {"promoted": too_large, "linked": too_large}


def test_a_copy_in_parts_replaces_nothing_and_leaves_no_parts(s3_bucket, too_large):
    s3_bucket.put("b/taken", b"first")

    with pytest.raises(AlreadyExistsError):
        storage.promote(f"{s3_bucket.url}/a/large", f"{s3_bucket.url}/b/taken")

    assert s3_bucket.files("b") == {"taken": b"first"}
    assert s3_bucket.unfinished_uploads() == []


def test_the_users_way_to_copy_only_if_absent_is_used(s3_server, s3_bucket, monkeypatch):
    s3_bucket.put("large", bytes(9 * 2**20))
    monkeypatch.setenv("AWS_COPY_IF_NOT_EXISTS", "header: x-only-if-absent: yes")
    s3_server.fault = lambda request: 412 if "HTTP_X_ONLY_IF_ABSENT" in request else None

    with pytest.raises(AlreadyExistsError):
        storage.promote(f"{s3_bucket.url}/large", f"{s3_bucket.url}/copy")


@pytest.mark.parametrize("name", ["a//b.jpg", "/b.jpg", "a/./b.jpg", "a/../b.jpg", "a\tb.jpg"])
def test_any_key_is_listed_and_read(s3_bucket, name):
    s3_bucket.restore("t", {name: b"0123", "a/b.jpg": b"other", "b.jpg": b"other"})
    path = f"{s3_bucket.url}/t/{name}"

    entries = {entry.name: entry for entry in storage.walk(f"{s3_bucket.url}/t")}

    assert list(entries) == sorted([name, "a/b.jpg", "b.jpg"])
    assert storage.stat(path)[1:] == entries[name][1:]
    assert storage.read(path, version=entries[name].version) == b"0123"
    assert (storage.read(path, 1, 3), storage.read(path, 4)) == (b"12", b"")
    with pytest.raises(ChangedError):
        storage.read(path, version=entries["b.jpg"].version)


def test_an_image_whose_key_has_two_slashes_is_converted(s3_bucket, tmp_path):
    images = published(draw_folders(tmp_path / "in", {"cat": 2, "dog": 2}))
    images["dog//001.jpg"] = images.pop("dog/001.jpg")
    s3_bucket.restore("in", images)

    stats = beam_pipeline.convert(f"{s3_bucket.url}/in", tmp_path / "out", image_size=16)

    assert (stats.counts.written, stats.classes) == (4, ["cat", "dog"])


def test_a_profile_gives_the_keys_the_region_and_the_address(
    s3_server, s3_bucket, signatures, home, monkeypatch
):
    keys = "[{0}]\naws_access_key_id = {0}-key\naws_secret_access_key = made-up\n"
    write(home / ".aws/credentials", (keys.format("default") + keys.format("lab")).encode())
    settings = f"[profile lab]\nregion = eu-west-3\nendpoint_url = {s3_server.url}\n"
    write(home / ".aws/config", settings.encode())

    assert list_and_read(f"{s3_bucket.url}/folder") == [b"1"]
    assert ["Credential=default-key/" in signature for signature in signatures] == [True, True]

    signatures.clear()
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    # Checked before any request, which would otherwise leave this machine.
    clients = s3_clients.clients_of(s3_bucket.url.removeprefix("s3://"))
    assert clients.boto3.meta.endpoint_url == clients.store.config["endpoint"] == s3_server.url
    assert list_and_read(f"{s3_bucket.url}/folder") == [b"1"]
    assert [bool(re.search(r"=lab-key/\d+/eu-west-3/", signature)) for signature in signatures] == [
        True
    ] * 2


def test_a_misspelt_profile_is_named(s3_bucket, signatures, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "lbb")

    with pytest.raises(StorageError, match=r"profile \(lbb\) could not be found"):
        storage.read(f"{s3_bucket.url}/folder/file")


def test_a_public_bucket_is_read_without_a_signature(s3_bucket, signatures, monkeypatch):
    s3_bucket.put("public/file", b"2", ACL="public-read")
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")

    assert list_and_read(f"{s3_bucket.url}/public") == [b"2"]
    assert signatures == [None, None]


def test_folders_are_found_past_many_files(s3_bucket, monkeypatch):
    monkeypatch.setattr(s3, "_KEYS_PER_PAGE", 2)
    s3_bucket.restore("t", dict.fromkeys(["a/1", "a/2", "a/3", "a0", "b", "b c", "d/1"], b"x"))
    folders, files = storage.children(f"{s3_bucket.url}/t")
    assert (folders, [file.name for file in files]) == (["a", "d"], ["a0", "b", "b c"])


def test_a_brief_outage_is_retried_and_a_refusal_explained(s3_server, s3_bucket, monkeypatch):
    monkeypatch.setitem(s3_clients.RETRY, "backoff", _QUICKLY)
    statuses = iter([503, 500, None, 403])
    s3_server.fault = lambda request: next(statuses)
    storage.write(f"{s3_bucket.url}/a/file", b"1")
    with pytest.raises(StorageError, match=r"a/file: Access Denied.\n.* rights"):
        storage.read(f"{s3_bucket.url}/a/file")


@pytest.mark.parametrize(
    ("status", "code", "fix"),
    [
        (400, "ExpiredToken", "Set AWS_ACCESS_KEY_ID"),
        (400, "KeyTooLongError", "The service refuses"),
        (400, "RequestTimeout", "Run the same command again"),
        (403, "InvalidObjectState", "Restore the object"),
        (403, "RequestTimeTooSkewed", "Set this machine's clock"),
    ],
)
def test_a_refusal_has_its_reason_and_its_own_fix(s3_server, status, code, fix):
    s3_server.fault, s3_server.refusal = lambda request: status, (code, "In its own words.")
    with pytest.raises(StorageError, match=f"file: In its own words.\n{fix}"):
        storage.read("s3://bucket/file")


def test_the_advice_for_a_requester_pays_bucket_works(s3_server, s3_bucket, monkeypatch):
    s3_bucket.put("file", b"1")
    s3_server.fault = lambda request: None if "HTTP_X_AMZ_REQUEST_PAYER" in request else 403
    with pytest.raises(DeniedError, match="AWS_REQUEST_PAYER=true"):
        storage.read(f"{s3_bucket.url}/file")
    monkeypatch.setenv("AWS_REQUEST_PAYER", "true")
    assert list_and_read(s3_bucket.url) == [b"1"]


_QUICKLY = {"init_backoff": timedelta(seconds=0.01), "max_backoff": timedelta(seconds=1), "base": 2}


def test_without_keys_it_says_how_to_give_them(s3_bucket, monkeypatch, cli, tmp_path):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    result = cli("convert", s3_bucket.url, tmp_path / "out")
    assert result.returncode == 1 and "Set AWS_ACCESS_KEY_ID" in result.stderr


def test_without_the_extra_it_gives_the_install_line():
    code = "import sys; sys.modules['obstore'] = None; from beam_pipeline.cli import run; run()"
    command = [sys.executable, "-c", code, "inspect", "s3://bucket/records"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "pip install 'shardwright[s3]'" in result.stderr and "Traceback" not in result.stderr
