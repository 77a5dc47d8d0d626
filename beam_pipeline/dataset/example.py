"""Serializes and parses `tf.train.Example` without TensorFlow.

Importing TensorFlow would cost every worker several seconds and 650 MB.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Scalar = bytes | str | int | float
# The features of a record, by key. A value's Python type decides whether it is stored as a bytes,
# float or int64 list. For a list or tuple, the type of the first item decides.
Features = Mapping[str, Scalar | Sequence[Scalar]]

_Field = descriptor_pb2.FieldDescriptorProto
_LIST_TYPES = (list, tuple)
_DTYPES = {bytes: "bytes", str: "bytes", float: "float", int: "int64", bool: "int64"}
_encode_text = operator.methodcaller("encode", "utf-8", "backslashreplace")


def _build_example_class() -> Any:
    """Returns a protobuf message class with the same wire format as `tf.train.Example`."""
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", package="x", syntax="proto3")

    # A Feature is one of three kinds of list.
    feature = file.message_type.add(name="Feature")
    feature.oneof_decl.add(name="kind")
    dtypes = {"bytes": _Field.TYPE_BYTES, "float": _Field.TYPE_FLOAT, "int64": _Field.TYPE_INT64}
    for number, (dtype, item_type) in enumerate(dtypes.items(), start=1):
        value_list = file.message_type.add(name=f"List_{dtype}")
        value_list.field.add(name="value", number=1, type=item_type, label=_Field.LABEL_REPEATED)
        feature.field.add(
            name=f"{dtype}_list", number=number, type_name=f".x.List_{dtype}", oneof_index=0
        )

    # Features is a map from a key to a Feature.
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


_Example = _build_example_class()


def serialize(features: Features) -> bytes:
    """Returns the features as a serialized Example. Equal features always give equal bytes.

    Empty lists are left out, because they break parsers that expect either one value or no key.
    """
    example = _Example()
    feature_map = example.features.feature
    for key, value in features.items():
        # Most features are a single number or text, which is quicker to append than a list.
        if type(value) is int:
            feature_map[key].int64_list.value.append(value)
            continue
        if type(value) is str:
            feature_map[key].bytes_list.value.append(_encode_text(value))
            continue
        items: Any = value if type(value) in _LIST_TYPES else (value,)
        if not items:
            continue
        item_type = type(items[0])
        if item_type is int or item_type is bool:
            feature_map[key].int64_list.value.extend(items)
        elif item_type is float:
            feature_map[key].float_list.value.extend(items)
        elif item_type is str:
            feature_map[key].bytes_list.value.extend(map(_encode_text, items))
        else:
            feature_map[key].bytes_list.value.extend(items)
    return example.SerializeToString(deterministic=True)


def with_empty_lists(dtypes: Mapping[str, str]) -> bytes:
    """Returns a serialized Example with an empty list for each key, of the dtype given for it.

    Concatenated protobufs merge. So putting these bytes before a record adds the keys that the
    record lacks, and leaves its own values as they are.
    """
    example = _Example()
    for key, dtype in dtypes.items():
        getattr(example.features.feature[key], f"{dtype}_list").SetInParent()
    return example.SerializeToString(deterministic=True)


def parse(record: bytes) -> dict[str, list[Any]]:
    """Returns the list of values for each key of a serialized Example, in order of key.

    Raises `google.protobuf.message.DecodeError` if the bytes are not an Example.
    """
    feature_map = _Example.FromString(record).features.feature
    values = {}
    for key in sorted(feature_map):
        feature = feature_map[key]
        list_name = feature.WhichOneof("kind")
        if list_name:
            values[key] = list(getattr(feature, list_name).value)
    return values


def parse_keys(
    record: bytes, keys: Sequence[str], stored_keys: Sequence[str] = ()
) -> dict[str, list[Any]]:
    """Returns the values of only these keys of a serialized Example. A missing key gets `[]`.

    If the record has other names for the keys, `stored_keys` gives those, in the same order.
    """
    feature_map = _Example.FromString(record).features.feature
    values = {}
    for key, stored_key in zip(keys, stored_keys or keys, strict=True):
        feature = feature_map[stored_key]
        list_name = feature.WhichOneof("kind")
        values[key] = list(getattr(feature, list_name).value) if list_name else []
    return values


def describe(features: Features) -> list[tuple[str, str, bool]]:
    """Returns `(key, dtype, is_list)` for each feature that `serialize` would write."""
    values: Mapping[str, Any] = features
    # This runs for every image, and a loop with `append` would add a call for each key.
    return [
        (key, _DTYPES[type(value[0])], True)
        if type(value) in _LIST_TYPES
        else (key, _DTYPES[type(value)], False)
        for key, value in values.items()
        if value or type(value) not in _LIST_TYPES
    ]
