"""`--class_masks`: pairs each image with the PNG at the same place in another folder."""

import functools
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass

from beam_pipeline import storage
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Blob, Sample
from beam_pipeline.sources import pairing, paths
from beam_pipeline.sources.probe import InputProbe
from beam_pipeline.sources.rows import AnnotationRow, FileEntry, extension
from beam_pipeline.sources.tasks import Result, Task

_SUFFIXES = ("", "_mask", "_seg", "_segmentation", "_label", "_gt")
_NAMES_TO_TRY = 8


def list_masks(probe: InputProbe, root: str, image_folders: list[str]) -> Task:
    names = list(probe.files_below(root, ".png"))
    if not names:
        raise DataError(f"{root} holds no PNG.\nPoint --class_masks at the folder of masks.")
    tried = names[:: -(-len(names) // _NAMES_TO_TRY)]
    top = probe.options.image_root or probe.root
    near = [storage.join(top, name) for name in probe.folders(top) if paths.names_images(name)]
    above = [paths.parent(folder) for folder in image_folders if folder != top]
    folders = list(dict.fromkeys([*image_folders, *above, *near, top]))
    for suffix in _SUFFIXES:
        stems = [name[:-4].removesuffix(suffix) for name in tried]
        for folder in folders:
            if any(probe.has_image(folder, stem) for stem in stems):
                # One flat folder of masks may serve the folders of all splits.
                mirrors = (
                    tuple(sorted(set(image_folders))) if folder in image_folders else (folder,)
                )
                describe = functools.partial(_describe, root, mirrors, suffix)
                return pairing.Pairing(describe).listing(root, probe.options)
    raise DataError(
        f"{root} does not mirror the images: for the mask {tried[0]}, there is no image "
        f"{tried[0][:-4]}.* in {', '.join(folders[:4])}.\n"
        "Point --class_masks at a folder whose PNGs have the images' paths and names."
    )


def _describe(root: str, mirrors: tuple[str, ...], suffix: str, file: Blob) -> list[FileEntry]:
    if extension(file.uri) != ".png":
        return []
    stem = posixpath.splitext(file.uri[paths.id_start(file.uri, root) :])[0].removesuffix(suffix)
    return [
        FileEntry(storage.join(mirror, f"{stem}.png"), file, is_mask=True) for mirror in mirrors
    ]


@dataclass(frozen=True)
class ThroughJoin(Task):
    """Sends the samples of a folder to the join, where their masks wait."""

    task: Task
    root: str
    masks: str

    def run(self) -> Iterator[Task | Result]:
        for item in self.task.run():
            if isinstance(item, Task):
                yield ThroughJoin(item, self.root, self.masks)
            elif not isinstance(item, Sample):
                yield item
            elif not paths.is_inside(item.uri, self.masks):
                yield FileEntry(item.uri, Blob(item.uri, item.size, item.version))
                start = paths.id_start(item.uri, self.root)
                yield AnnotationRow(
                    item.uri,
                    split=item.split or "",
                    labels=item.labels,
                    problem=item.problem,
                    id_start=start,
                )
