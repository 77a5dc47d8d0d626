import pytest

from beam_pipeline.sample import Blob, Box, DeclaredSize, tables
from beam_pipeline.sources.joining.join_buckets import RowPartitioner, group_by_key
from beam_pipeline.sources.joining.table_rows import TableRow
from beam_pipeline.sources.rows import AnnotationRow, FileEntry, RecordRow

BOX = Box("cat", (1, 2.0, 3.5, 4), area=7, mask="#3", keypoints=(1.0, 2.0, 2))


@pytest.mark.parametrize(
    "item",
    [
        AnnotationRow("a.jpg", objects=(BOX,), declared=DeclaredSize(4, 3), columns=(("k", "v"),)),
        AnnotationRow("a.jpg", class_mask=Blob("a.png", 1, "2"), problem=("missing", "why")),
        AnnotationRow("caf\udce9.jpg", objects=(BOX,)),
        AnnotationRow("a.jpg", source_id=10**30),
        TableRow("a.jpg", labels=("cat",)),
        FileEntry(Blob("a.jpg", 1, "2"), split="train"),
        FileEntry(Blob("caf\udce9.jpg", 1, "2")),
        RecordRow({"id": "a"}, "file@0"),
    ],
)
def test_an_item_survives_the_shuffle_with_the_types_of_its_values(item):
    partitioner = RowPartitioner(3)
    partitioner.add(item)
    [(_, batch)] = partitioner.flush()
    assert repr(list(group_by_key([tables.unpack(tables.pack(batch))]))) == repr([[item]])
