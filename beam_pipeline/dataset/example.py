"""`tf.train.Example` without TensorFlow, which would cost every worker seconds and 650 MB."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Scalar = bytes | str | int | float
# The Python type picks the list type; a list takes that of its first item.
Features = Mapping[str, Scalar | Sequence[Scalar]]

_Field = descriptor_pb2.FieldDescriptorProto
_LISTS = (list, tuple)
_as_bytes = operator.methodcaller("encode", errors="backslashreplace")
_KINDS = {bytes: "bytes", str: "bytes", float: "float", int: "int64", bool: "int64"}


def _example_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", package="x", syntax="proto3")
    feature = file.message_type.add(name="Feature")
    feature.oneof_decl.add(name="kind")
    lists = {"bytes": _Field.TYPE_BYTES, "float": _Field.TYPE_FLOAT, "int64": _Field.TYPE_INT64}
    for number, (kind, item_type) in enumerate(lists.items(), start=1):
        values = file.message_type.add(name=f"List_{kind}")
        values.field.add(name="value", number=1, type=item_type, label=_Field.LABEL_REPEATED)
        name, type_name = f"{kind}_list", f".x.List_{kind}"
        feature.field.add(name=name, number=number, type_name=type_name, oneof_index=0)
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
        items: Any = value if type(value) in _LISTS else (value,)
        kind = type(items[0]) if items else None
        if kind is int or kind is bool:
            table[key].int64_list.value.extend(items)
        elif kind is float:
            table[key].float_list.value.extend(items)
        elif kind is str:
            table[key].bytes_list.value.extend(map(_as_bytes, items))
        elif kind:
            table[key].bytes_list.value.extend(items)
    return example.SerializeToString(deterministic=True)


def with_empty_lists(dtypes: Mapping[str, str]) -> bytes:
    """Put before a record, it gives these keys to one that lacks them, as protobufs merge."""
    example = _Example()
    for key, dtype in dtypes.items():
        getattr(example.features.feature[key], f"{dtype}_list").SetInParent()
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
    values: Mapping[str, Any] = features
    return [
        (key, _KINDS[type(value[0])], True)
        if type(value) in _LISTS
        else (key, _KINDS[type(value)], False)
        for key, value in values.items()
        if value or type(value) not in _LISTS
    ]
