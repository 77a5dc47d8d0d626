"""A storage scheme that the package has never heard of: `other://name/...` is a local folder."""

from beam_pipeline.storage.local import LocalDisk

_DISK = LocalDisk()


class OtherScheme:
    is_remote = lists_ranges = True
    versions_follow_bytes = False

    def normalized(self, path):
        return path.rstrip("/")

    def real_path(self, path):
        return path

    def promote(self, source, target):
        _DISK.promote(_local(source), _local(target))

    def replace(self, source, target):
        _DISK.replace(_local(source), _local(target))

    def link(self, source, target, version):
        return _DISK.link(_local(source), _local(target), version)

    def __getattr__(self, name):
        return lambda path, *more, **named: getattr(_DISK, name)(_local(path), *more, **named)


def _local(path):
    assert path.startswith("other://disk/")
    return path.removeprefix("other://disk")
