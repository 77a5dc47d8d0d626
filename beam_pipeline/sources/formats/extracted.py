"""Reads the two files in which `extract` keeps what its output format cannot hold.

`columns.csv` has each image's id, fold, group, source id and columns. `details.jsonl` has a header
about the classes and keypoints, and then the annotations that do not fit the format. Both are found
by their names and their first bytes, so no flag names them. `tools.extract.side_files` writes them.
"""

import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from beam_pipeline import storage
from beam_pipeline.config.path_pattern import names_in
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.dataset import layout, published
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Blob, Box
from beam_pipeline.sample.split_names import FOLD_PATTERN
from beam_pipeline.sources.formats import coco, yolo, yolo_yaml
from beam_pipeline.sources.formats.parsing import delimited, fields
from beam_pipeline.sources.formats.parsing.fields import ParseError
from beam_pipeline.sources.formats.parsing.json_stream import json_rows
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.sources.layout.masks import MaskFinder
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.rows import AnnotationRow, ExtractedRow
from beam_pipeline.sources.scan_result import SourceMetadata
from beam_pipeline.sources.tasks import Result, Task
from beam_pipeline.storage import members
from beam_pipeline.storage.csv_file import unguarded

TABLE = "columns.csv"
DETAILS = "details.jsonl"
YOLO_YAML = "data.yaml"
# The two folders of a data set with class masks.
IMAGES = "images"
MASKS = "masks"
# The first columns of the table. The user's columns follow, and may have the same names.
TABLE_COLUMNS = ("file", "id", "fold", "group", "source_id", "bytes")
# The first key of the details' header. Its value is the version of the file's format.
DETAILS_KEY = "shardwright_details"
DETAILS_VERSION = 1

# A spreadsheet may have saved the table with another separator, or with quotation marks.
_SEPARATOR = "[,;\t]"
_SIGNATURES = {
    TABLE: re.compile('"?' + f'"?{_SEPARATOR}"?'.join(TABLE_COLUMNS) + r"\b"),
    DETAILS: re.compile(rf'\{{\s*"{DETAILS_KEY}"'),
}
_NUMBER_OR_NOTHING = re.compile("[0-9]{0,18}")


@dataclass(frozen=True)
class _ReadTable(Task):
    """A task that reads `columns.csv`."""

    file: TextFile
    options: SourceOptions
    separator: str

    def _lines(self) -> Iterator[tuple[int, list[str]]]:
        """Yields each row's line number and its exact cells, starting with the header."""
        with self.file.opened() as stream:
            # A cell may hold a carriage return.
            stream.reconfigure(newline="")  # type: ignore[attr-defined]
            reader = delimited.csv.reader(stream, delimiter=self.separator, strict=True)
            try:
                for cells in filter(any, reader):
                    yield reader.line_num, list(map(unguarded, cells))
            except delimited.csv.Error as error:
                cause = f"its quotation marks do not pair up ({error})"
                raise ParseError(cause).at(self.file.path, reader.line_num) from None

    def user_columns(self) -> list[str]:
        """Returns the names of the user's columns."""
        _, header = next(self._lines())
        return header[len(TABLE_COLUMNS) :]

    def run(self) -> Iterator[Result]:
        """Yields a row for each file. Its fold is left out if --folds asks for another number."""
        folds = self.options.folds
        keeps_folds = not folds or folds == len({row.fold for row in self._rows() if row.fold})
        for row in self._rows():
            yield row if keeps_folds else row._replace(fold=None)

    def _rows(self) -> Iterator[ExtractedRow]:
        names = self.user_columns()
        line_by_id: dict[str, int] = {}
        lines = self._lines()
        next(lines)
        for line, cells in lines:
            try:
                row = self._parse(cells, names)
                if row.id and line_by_id.setdefault(row.id, line) != line:
                    cause = f"line {line_by_id[row.id]} has the id {row.id!r} too"
                    raise ParseError(cause, "Leave the id of a new image empty.")
            except ParseError as error:
                raise error.at(self.file.path, line) from None
            yield row

    def _parse(self, cells: list[str], names: list[str]) -> ExtractedRow:
        options = self.options
        width = len(TABLE_COLUMNS) + len(names)
        if any(cells[width:]):
            raise ParseError(f"it has {len(cells)} cells, and the header {width}")
        name, image_id, fold, group, source_id, size, *values = (cells + [""] * width)[:width]
        if fold and not re.fullmatch(FOLD_PATTERN, fold):
            fix = "To put an image into validation or test, move it there."
            raise ParseError(f"its fold is {fields.show(fold)}, and not a name such as fold0", fix)
        if not all(map(_NUMBER_OR_NOTHING.fullmatch, (source_id, size))):
            raise ParseError("its source_id and its bytes must be whole numbers, or empty")

        columns = {}
        for column, value in zip(names, values, strict=True):
            if self.separator == ";" and fields.is_number(value):
                value = value.replace(",", ".")
            if column and value:
                columns[column] = value
        if options.group_by in names:
            group = columns.get(options.group_by or "", "")
        if not options.keeps_every_column:
            columns = {key: columns[key] for key in options.keep_columns if key in columns}
        return ExtractedRow(
            uri=storage.join(paths.parent(self.file.path), name),
            origin=self.file.path,
            id=image_id,
            fold=fold or None,
            group=group or None,
            source_id=int(source_id) if source_id else None,
            size=int(size) if size else None,
            columns=tuple(columns.items()),
        )


@dataclass(frozen=True)
class _ReadDetails(Task):
    """A task that reads `details.jsonl`."""

    file: TextFile
    options: SourceOptions

    def header(self) -> dict[str, Any]:
        """Returns the first line. Raises DataError if another release wrote the file."""
        _, header = next(json_rows(self.file))
        if header.get(DETAILS_KEY) != DETAILS_VERSION:
            raise DataError(f"{self.file.path} is of a later release.\nUpgrade Shardwright.")
        return header

    def run(self) -> Iterator[Result]:
        """Yields a row for each image, with the annotations that --include asks for."""
        items = json_rows(self.file)
        _, header = next(items)
        for line, item in items:
            try:
                yield self._parse(item, len(fields.as_list(header.get("flip_idx"), "`flip_idx`")))
            except ParseError as error:
                raise error.at(self.file.path, line) from None

    def _parse(self, item: dict[str, Any], keypoints_in_line: int) -> ExtractedRow:
        options = self.options
        objects = []
        for value in fields.as_list(item.get("objects"), "`objects`"):
            instance = fields.as_dict(value, "an object")
            line = fields.text(instance.get("line"), "`line`")
            shown = yolo.parse_line(line, options, keypoints_in_line) if line else None
            objects.append((shown, self._parse_object(instance)))
        [name] = _texts([item.get("file")], "`file`")
        labels = _texts(item.get("labels"), "`labels`")
        captions = _texts(item.get("captions"), "`captions`")
        return ExtractedRow(
            uri=storage.join(paths.parent(self.file.path), name),
            origin=self.file.path,
            size=round(fields.number(item.get("bytes"), "`bytes`")),
            labels=labels if "labels" in options.include else (),
            captions=captions if "captions" in options.include else (),
            objects=tuple(objects) if options.wants_objects else (),
            lacks_class_mask=item.get("class_mask") is False,
        )

    def _parse_object(self, instance: dict[str, Any]) -> Box:
        options = self.options
        mask = ""
        if "masks" in options.include:
            mask = coco.parse_segmentation(instance.get("segmentation"), options.max_pixels)
        keypoints: tuple[float, ...] = ()
        if "keypoints" in options.include:
            keypoints = fields.keypoints(fields.numbers(instance.get("keypoints"), "`keypoints`"))
        area = instance.get("area")
        return Box(
            label=_texts([instance.get("label")], "`label`")[0],
            box=fields.corners(fields.numbers(instance.get("box"), "`box`"), "xyxy"),
            relative=fields.boolean(instance.get("relative"), "`relative`"),
            area=None if area is None else fields.number(area, "`area`"),
            crowd=fields.boolean(instance.get("crowd"), "`crowd`"),
            difficult=fields.boolean(instance.get("difficult"), "`difficult`"),
            mask=mask,
            keypoints=keypoints,
        )


def _texts(value: Any, what: str) -> tuple[str, ...]:
    """Returns a list of texts exactly as they are, which the functions of `fields` would strip."""
    texts = tuple(fields.as_list(value, what))
    if not all(isinstance(text, str) for text in texts):
        raise ParseError(f"{what} is missing, or is not text")
    return texts


@dataclass(frozen=True)
class _WithClassNames:
    """A rule that gives an image the row of its path, with the true name of its class."""

    row_of_image: Callable[[str], AnnotationRow | None]
    class_by_folder: dict[str, str]

    def __call__(self, uri: str) -> AnnotationRow | None:
        row = self.row_of_image(uri)
        if not row:
            return None
        labels = (self.class_by_folder.get(label, label) for label in row.labels)
        return row._replace(labels=tuple(labels))


class _MirroredMasks(MaskFinder):
    """The finder of the masks that `extract` wrote: `masks/X.png` belongs to `images/X`.

    The usual finder goes by the names of folders, which here may be anything.
    """

    def row_of(self, file: Blob) -> AnnotationRow:
        [folder] = self.folders
        name = posixpath.splitext(file.uri)[0].removeprefix(f"{folder}/")
        image = storage.join(paths.parent(folder), IMAGES, name)
        return AnnotationRow(image, file.uri, optional=True, class_mask=file)


class SideFiles(NamedTuple):
    """The tasks for the files that `extract` left in an input, and the finder of its masks."""

    folder: str
    table: _ReadTable | None
    details: _ReadDetails | None
    masks: MaskFinder | None
    # The addresses of the list of attached columns, and of their files.
    attached: list[str]

    @property
    def tasks(self) -> list[_ReadTable | _ReadDetails]:
        """Returns the tasks of the files that are there."""
        return [task for task in (self.table, self.details) if task]

    def hidden_from(self, probe: InputProbe) -> InputProbe:
        """Returns a probe for the format itself, without these files and the columns they give."""
        options = probe.options
        if self.table:
            names = self.table.user_columns()
            elsewhere = tuple(name for name in options.keep_columns if name not in names)
            options = options._replace(keep_columns=elsewhere)
            # An update keeps the --group_by of its base, and the table has the groups themselves.
            may_be_elsewhere = options.table or options.group_by in names_in(options.path_pattern)
            if options.group_by in names or not may_be_elsewhere:
                options = options._replace(group_by=None)
        if self.masks:
            options = options._replace(class_masks=None)
        own_paths = {*self.attached, *(task.file.path for task in self.tasks)}
        masks = self.masks or MaskFinder()
        return probe.with_options(options).hiding(
            lambda path: path in own_paths or masks.is_mask(path)
        )

    def add_to(self, plan: ReadPlan, options: SourceOptions) -> None:
        """Makes the plan for the format read these files too."""
        plan.is_plain = False
        plan.masks = self.masks or plan.masks
        for task in self.tasks:
            plan.tasks.append(task)
            plan.used.add(task.file.path)
            name = posixpath.basename(task.file.path)
            plan.metadata.readings.append(f"{name} has what `extract` wrote beside the images")
        if self.details:
            try:
                _apply_header(self.details.header(), plan, options)
            except ParseError as error:
                raise error.at(self.details.file.path, 1) from None
        plan.used.update(self.attached)
        # A base has these columns already, unless the user has removed them from it.
        has_base = len(options.data_sets) > 1
        if self.attached and (options.input in options.add or not has_base):
            self._carry_attached(plan)

    def _carry_attached(self, plan: ReadPlan) -> None:
        entry = storage.stat(self.attached[0])
        if entry and members.is_member(entry.version):
            raise DataError(
                f"{self.attached[0]} lists attached columns, which are not read from an archive.\n"
                "Unpack the archive, and give its folder."
            )
        plan.metadata.data_sets.add(self.folder)


def _apply_header(header: dict[str, Any], plan: ReadPlan, options: SourceOptions) -> None:
    """Adds to a plan what the header of `details.jsonl` says about classes and keypoints."""
    metadata = plan.metadata
    classes = _texts(header.get("classes"), "`classes`")
    folders = _texts(header.get("folders"), "`folders`")
    if folders and plan.row_of_image:
        class_by_folder = dict(zip(folders, classes, strict=False))
        plan.row_of_image = _WithClassNames(plan.row_of_image, class_by_folder)
        metadata.merge(SourceMetadata.declaring(classes))
    category_ids = map(str, fields.as_list(header.get("category_ids"), "`category_ids`"))
    metadata.category_ids.update(zip(classes, category_ids, strict=False))
    if "keypoints" not in options.include:
        return

    names = _texts(header.get("keypoint_names"), "`keypoint_names`")
    if names:
        metadata.keypoint_names.add(names)
    # A `flip_idx` that the user has changed in the YAML file stays.
    if list(metadata.keypoint_mirrors) == header.get("flip_idx", []):
        mirrors = header.get("keypoint_mirrors")
        metadata.keypoint_mirrors = yolo_yaml.parse_flip_idx(mirrors, len(names))


def find(probe: InputProbe) -> SideFiles | None:
    """Returns the files that `extract` wrote at the top of an input, or None if there are none.

    A file that --table names is read as any other table is.
    """
    options = probe.options
    if probe.is_file and posixpath.basename(options.input) != YOLO_YAML:
        return None
    top = probe.root
    # An archive of the files may hold them in one folder.
    while not probe.is_file and len(probe.folders(top)) == 1 and not probe.file_names(top):
        top = storage.join(top, probe.folders(top)[0])

    def open_file(name: str) -> TextFile | None:
        path = storage.join(top, name)
        if name not in probe.file_names(top) or path in options.table:
            return None
        if not _SIGNATURES[name].match(probe.head(path)):
            return None
        return TextFile(path, options.encoding or "utf-8")

    table = open_file(TABLE)
    details = open_file(DETAILS)
    if not table and not details:
        return None
    read_table = None
    if table:
        separator = re.findall(_SEPARATOR, probe.head(table.path))[0]
        read_table = _ReadTable(table, options, separator)
    masks = None
    if options.class_masks == storage.join(top, MASKS):
        masks = _MirroredMasks((options.class_masks,))
    return SideFiles(
        folder=top,
        table=read_table,
        details=_ReadDetails(details, options) if details else None,
        masks=masks,
        attached=_attached_files(top),
    )


def _attached_files(folder: str) -> list[str]:
    """Returns the addresses of `attached.json` and then of the files that it lists, or []."""
    columns = published.read_attached(folder).values()
    if not columns:
        return []
    names = [layout.ATTACHED_LIST, *(file.path for column in columns for file in column.files)]
    return [storage.join(folder, name) for name in names]
