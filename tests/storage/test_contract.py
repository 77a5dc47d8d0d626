"""One contract for every backend. A new scheme needs a root here."""

import pytest

from beam_pipeline import storage
from beam_pipeline.errors import AlreadyExistsError, ChangedError, NotFoundError
from tests.support.golden import picture

ROOTS = {"local": "", "emulator": "gs", "fake": "gs", "s3": "s3", "other": "other"}
everywhere = pytest.mark.parametrize("root", ROOTS, indirect=True)
# The emulator ignores preconditions.
with_preconditions = pytest.mark.parametrize(
    "root", sorted(ROOTS.keys() - {"emulator"}), indirect=True
)


@pytest.fixture
def root(request, tmp_path, monkeypatch):
    if request.param == "other":
        monkeypatch.setitem(storage.SCHEMES, "other", "tests.support.other_scheme:OtherScheme")
        return f"other://disk{tmp_path}/root"
    if request.param == "local":
        return str(tmp_path / "root")
    if request.param == "fake":
        request.getfixturevalue("fake_gcs").page_size = 2
    return request.getfixturevalue(f"{request.param}_bucket").url + "/root"


def test_every_scheme_has_a_root():
    assert storage.SCHEMES.keys() <= set(ROOTS.values())


@everywhere
def test_a_path_has_one_spelling(root):
    backend = storage.backend(root)
    assert backend.normalized(f"{root}/") == backend.real_path(root) == root
    assert storage.is_address(root) == backend.is_remote == ("://" in root)


@everywhere
def test_a_table_of_addresses_is_converted_and_verified(root, cli):
    for name in ("cat", "dog"):
        storage.write(f"{root}/photos/{name}", picture(name))
    rows = "".join(f"{root}/photos/{name},{name}\n" for name in ("cat", "dog"))
    storage.write(f"{root}/rows.csv", f"image,label\n{rows}".encode())
    result = cli("convert", "--input", f"{root}/rows.csv", "--output", f"{root}/out")
    assert "2 of 2 images in 2 classes" in result.stdout, result.stderr
    assert cli("verify", f"{root}/out", "--decode").stdout.startswith("OK: 2 records")


@everywhere
def test_names_are_literal(root):
    names = ["a1.jpg", "a[1].jpg", "b *?.jpg", "c#%41+.jpg", "é/猫.jpg", "x.gz"]
    for name in names:
        storage.write(f"{root}/{name}", name.encode())
    storage.delete(f"{root}/a[1].jpg")
    left = [entry.name for entry in storage.walk(root)]
    assert left == sorted(set(names) - {"a[1].jpg"})
    assert [storage.read(f"{root}/{name}").decode() for name in left] == left


@everywhere
def test_listing_is_ordered_ranged_and_stops_at_the_folder(root):
    for name in ["t/b/1", "t/a", "t/b.x", "t/c/d/2", "t2/stranger"]:
        storage.write(f"{root}/{name}", b"12")
    assert [entry.name for entry in storage.walk(f"{root}/t")] == ["a", "b.x", "b/1", "c/d/2"]
    assert [entry.name for entry in storage.walk(f"{root}/t/", "b.x", "c")] == ["b.x", "b/1"]
    folders, files = storage.children(f"{root}/t")
    assert (folders, [(file.name, file.size) for file in files]) == (
        ["b", "c"],
        [("a", 2), ("b.x", 2)],
    )
    assert storage.children(f"{root}/t", limit=3).folders == ["b"]
    assert list(storage.walk(f"{root}/absent")) == []


@everywhere
def test_ranges_streams_and_checksums(root):
    path = f"{root}/digits"
    storage.write(path, b"123456789")
    assert (storage.read(path, 2, 5), storage.read(path, 7)) == (b"345", b"89")
    with storage.open_stream(path) as stream:
        assert (stream.read(4), stream.seek(-2, 2), stream.read()) == (b"1234", 7, b"89")
    assert storage.checksum(path) == "e3069283"  # The check value of CRC-32C.
    assert storage.stat(path).size == 9


@everywhere
def test_absent_files(root):
    storage.write(f"{root}/folder/file", b"x")
    assert storage.stat(f"{root}/absent") is None
    assert storage.stat(f"{root}/folder") is None
    storage.delete(f"{root}/absent")
    with pytest.raises(NotFoundError, match="absent"):
        storage.read(f"{root}/absent")


@everywhere
def test_a_failed_writer_leaves_nothing(root):
    with pytest.raises(ZeroDivisionError), storage.writer(f"{root}/file") as file:
        file.write(b"half")
        raise ZeroDivisionError
    assert list(storage.walk(root)) == []


@everywhere
def test_a_large_file_round_trips_and_is_promoted(root):
    data = bytes(range(256)) * 40_000
    storage.write(f"{root}/large", data)
    storage.promote(f"{root}/large", f"{root}/final/name")
    with storage.open_stream(f"{root}/final/name") as stream:
        assert b"".join(iter(lambda: stream.read(999_999), b"")) == data


@everywhere
def test_a_file_takes_the_place_of_another(root):
    for data in (b"old", b"newer"):
        storage.write(f"{root}/work/{len(data)}", data)
        storage.replace(f"{root}/work/{len(data)}", f"{root}/target")
        assert storage.read(f"{root}/target") == data
    with pytest.raises(NotFoundError):
        storage.replace(f"{root}/work/gone", f"{root}/target")
    assert storage.read(f"{root}/target") == b"newer"


@with_preconditions
def test_creation_is_only_if_absent(root):
    storage.write(f"{root}/first", b"1")
    storage.write(f"{root}/second", b"2")
    with pytest.raises(AlreadyExistsError):
        storage.write(f"{root}/first", b"3")
    with pytest.raises(AlreadyExistsError):
        storage.promote(f"{root}/second", f"{root}/first")
    assert storage.read(f"{root}/first") == b"1"


@with_preconditions
def test_versions_guard_reads_and_deletes(root):
    path = f"{root}/file"
    storage.write(path, b"old")
    old = storage.stat(path).version
    storage.write(path, b"newer", replace=True)
    with pytest.raises(ChangedError):
        storage.read(path, version=old)
    storage.delete(path, old)
    storage.delete(path, storage.stat(path).version)
    with pytest.raises(ChangedError):
        storage.read(path, version=old)
    assert storage.stat(path) is None


@everywhere
def test_a_link_leaves_its_source(root):
    storage.write(source := f"{root}/old/file", b"bytes")
    assert storage.link(source, f"{root}/new/name", storage.stat(source).version)
    assert storage.read(source) == storage.read(f"{root}/new/name") == b"bytes"


@with_preconditions
def test_a_link_is_to_one_version(root):
    storage.write(source := f"{root}/file", b"old")
    old = storage.stat(source).version
    storage.write(source, b"newer", replace=True)
    with pytest.raises(ChangedError):
        storage.link(source, f"{root}/first", old)
    storage.delete(source)
    with pytest.raises(ChangedError):
        storage.link(source, f"{root}/second", old)
