"""An output folder that a test can snapshot, restore and break, on disk or in the fake bucket."""

import errno
import functools
import itertools
import shutil
from pathlib import Path

from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from beam_pipeline import Config, ReadSamples, WriteDataset, storage
from beam_pipeline.pipeline import runners
from beam_pipeline.storage.local import LocalDisk, explained
from tests.support.images import write


class OnDisk:
    def __init__(self, root, monkeypatch):
        self.url = str(root)
        self._monkeypatch = monkeypatch

    def files(self, folder):
        root = Path(self.url, folder)
        return {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}

    def put(self, name, data):
        write(Path(self.url, name), data)

    def restore(self, folder, files):
        shutil.rmtree(Path(self.url, folder), ignore_errors=True)
        for name, data in files.items():
            self.put(f"{folder}/{name}", data)

    def fail_from(self, first):
        """Storage call number `first`, and each after it, fails. Returns a list of the failed."""
        numbers, failed, disk = itertools.count(), [], LocalDisk()

        def call(name, path, *arguments, **keywords):
            if first is not None and next(numbers) >= first:
                failed.append(name)
                with explained(name, path):
                    raise OSError(errno.EIO, "Input/output error")
            return getattr(LocalDisk, name)(disk, path, *arguments, **keywords)

        for name in vars(storage.Backend).keys() & vars(LocalDisk).keys() - {"prune"}:
            if not name.startswith(("_", "normalized", "real_path")):
                setattr(disk, name, functools.partial(call, name))
        self._monkeypatch.setattr(storage, "_LOCAL", disk)
        return failed


class InBucket:
    url = "gs://bucket"

    def __init__(self, server):
        self._server = server
        self._objects = server.buckets.setdefault("bucket", {})

    def files(self, folder):
        found = list(self._objects.items())
        return {n[len(folder) + 1 :]: o.data for n, o in found if n.startswith(f"{folder}/")}

    def put(self, name, data):
        self._server.put("bucket", name, data)

    def restore(self, folder, files):
        for name in self.files(folder):
            self._server.remove("bucket", f"{folder}/{name}")
        for name, data in files.items():
            self.put(f"{folder}/{name}", data)

    def fail_from(self, first):
        return _deny_from(self._server, first)


class InS3:
    def __init__(self, server, bucket):
        self.url, self.files, self.put = bucket.url, bucket.files, bucket.put
        self.restore, self.fail_from = bucket.restore, functools.partial(_deny_from, server)


def _deny_from(server, first):
    numbers, failed = itertools.count(), []

    def fault(request):
        if first is not None and next(numbers) >= first:
            failed.append(request)
            return 403
        return None

    server.fault = fault
    return failed


def visible(files):
    return {name: data for name, data in files.items() if not name.startswith("_")}


def prepared(**options):
    """A function that runs one conversion's graph, which is built only once."""
    config = Config(**options)
    pipeline = runners.new_pipeline(runners.beam_options([]))
    _ = pipeline | ReadSamples(config) | WriteDataset(config)
    graph = pipeline.to_runner_api(default_environment=FnApiRunner()._default_environment)

    def run():
        try:
            FnApiRunner().run_via_runner_api(graph, PipelineOptions([]))
        except Exception as error:
            raise runners.expected_failure(error) or error from None

    return run
