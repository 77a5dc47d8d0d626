"""`tf.train.Example` without TensorFlow, which would cost every worker seconds and 650 MB."""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Scalar = bytes | str | int | float
# The Python type picks the list type; a list takes that of its first item.
Features = Mapping[str, Scalar | Sequence[Scalar]]

_Field = descriptor_pb2.FieldDescriptorProto
_LISTS = (list, tuple)
_KINDS = {bytes: "bytes", str: "bytes", float: "float", int: "int64", bool: "int64"}


def _example_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", package="x", syntax="proto3")
    feature = file.message_type.add(name="Feature")
    feature.oneof_decl.add(name="kind")
    lists = {"bytes": _Field.TYPE_BYTES, "float": _Field.TYPE_FLOAT, "int64": _Field.TYPE_INT64}
    for number, (kind, item_type) in enumerate(lists.items(), start=1):
        values = file.message_type.add(name=f"List_{kind}")
        values.field.add(name="value", number=1, type=item_type, label=_Field.LABEL_REPEATED)
        feature.field.add(name=kind, number=number, type_name=f".x.List_{kind}", oneof_index=0)
    features = file.message_type.add(name="Features")
    entry = features.nested_type.add(name="FeatureEntry", options={"map_entry": True})
    entry.field.add(name="key", number=1, type=_Field.TYPE_STRING)
    entry.field.add(name="value", number=2, type_name=".x.Feature")
    features.field.add(
        name="feature", number=1, type_name=".x.Features.FeatureEntry", label=_Field.LABEL_REPEATED
    )
    example = file.message_type.add(name="Example")
    example.field.add(name="features", number=1, type_name=".x.Features")
    # A private pool cannot clash with TensorFlow's own definitions in the same process.
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("x.Example"))


_Example = _example_class()


def serialize(features: Features) -> bytes:
    """Empty lists are left out: they break parsers that expect one value or none."""
    example = _Example()
    table = example.features.feature
    for key, value in features.items():
        if not isinstance(value, _LISTS):
            item = value.encode(errors="backslashreplace") if type(value) is str else value
            getattr(table[key], _KINDS[type(value)]).value.append(item)
        elif value:
            items: Sequence[Any] = value
            if type(items[0]) is str:
                items = [text.encode(errors="backslashreplace") for text in items]
            getattr(table[key], _KINDS[type(items[0])]).value.extend(items)
    return example.SerializeToString(deterministic=True)


def with_empty_lists(dtypes: Mapping[str, str]) -> bytes:
    """Put before a record, it gives these keys to one that lacks them, as protobufs merge."""
    example = _Example()
    for key, dtype in dtypes.items():
        getattr(example.features.feature[key], dtype).SetInParent()
    return example.SerializeToString(deterministic=True)


def parse(record: bytes) -> dict[str, list[Any]]:
    """Raises `google.protobuf.message.DecodeError` on anything but an Example."""
    table = _Example.FromString(record).features.feature
    kinds = {key: table[key].WhichOneof("kind") for key in sorted(table)}
    return {key: list(getattr(table[key], kind).value) for key, kind in kinds.items() if kind}


def parse_keys(record: bytes, keys: Sequence[str]) -> dict[str, list[Any]]:
    """Only those. One that the record lacks gets no values."""
    table, found = _Example.FromString(record).features.feature, {}
    for key in keys:
        kind = (feature := table[key]).WhichOneof("kind")
        found[key] = list(getattr(feature, kind).value) if kind else []
    return found


def describe(features: Features) -> list[tuple[str, str, bool]]:
    """The key, the list type and whether it is a list, for each feature that `serialize` writes."""
    described = []
    for key, value in features.items():
        if not isinstance(value, _LISTS):
            described.append((key, _KINDS[type(value)], False))
        elif value:
            described.append((key, _KINDS[type(value[0])], True))
    return described
