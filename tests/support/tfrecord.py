"""Writes and parses TFRecord files with protobuf alone, as an oracle and for fixtures."""

import struct
from pathlib import Path

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from shardstream import _core


def _field(name, number, kind, label="OPTIONAL", extra=""):
    kind = f"type: TYPE_{kind}" if kind.isupper() else f'type: TYPE_MESSAGE type_name: "{kind}"'
    return f'field {{ name: "{name}" number: {number} label: LABEL_{label} {kind} {extra} }}'


def _message(name, *parts):
    return f'message_type {{ name: "{name}" {" ".join(parts)} }}'


def _map(name, entry, kind):
    """A map field, declared as the repeated entries that it is on the wire.

    With a real map, protobuf would drop an entry that has an unknown field.
    """
    pair = _field("key", 1, "STRING") + _field("value", 2, kind)
    nested = f'nested_type {{ name: "{entry}" {pair} }}'
    return nested + _field(name, 1, entry, "REPEATED")


_SCHEMA = [
    'name: "example.proto" syntax: "proto3"',
    _message("BytesList", _field("value", 1, "BYTES", "REPEATED")),
    _message("FloatList", _field("value", 1, "FLOAT", "REPEATED")),
    _message("Int64List", _field("value", 1, "INT64", "REPEATED")),
    _message(
        "Feature",
        'oneof_decl { name: "kind" }',
        _field("bytes_list", 1, "BytesList", extra="oneof_index: 0"),
        _field("float_list", 2, "FloatList", extra="oneof_index: 0"),
        _field("int64_list", 3, "Int64List", extra="oneof_index: 0"),
    ),
    _message("Features", _map("feature", "FeatureEntry", "Feature")),
    _message("FeatureList", _field("feature", 1, "Feature", "REPEATED")),
    _message("FeatureLists", _map("feature_list", "FeatureListEntry", "FeatureList")),
    # An Example is a SequenceExample with a context alone.
    _message(
        "SequenceExample",
        _field("context", 1, "Features"),
        _field("feature_lists", 2, "FeatureLists"),
    ),
]
_POOL = descriptor_pool.DescriptorPool()
_POOL.Add(text_format.Parse("\n".join(_SCHEMA), descriptor_pb2.FileDescriptorProto()))
SequenceExample = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("SequenceExample"))


class Steps(list):
    """A feature list: one feature's values for each step."""


def _fill(feature, values):
    feature.SetInParent()
    if values is None:
        return
    if not isinstance(values, list | tuple | np.ndarray):
        values = [values]
    if len(values) and isinstance(values[0], bytes | str):
        feature.bytes_list.value.extend(v.encode() if isinstance(v, str) else v for v in values)
        return
    floats = np.asarray(values[:1]).dtype.kind == "f" and (len(values) or hasattr(values, "dtype"))
    numbers = feature.float_list if floats else feature.int64_list
    numbers.SetInParent()
    numbers.value.extend(values.tolist() if isinstance(values, np.ndarray) else values)


def example(features):
    """Serialises a dict of numbers, bytes, str, sequences of those, `Steps` or None (no kind).

    An empty list is stored as integers, and an empty float array as floats.
    """
    message = SequenceExample()
    message.context.SetInParent()
    for name, values in features.items():
        if isinstance(values, Steps):
            steps = message.feature_lists.feature_list.add(key=name).value
            steps.SetInParent()
            for step in values:
                _fill(steps.feature.add(), step)
        else:
            _fill(message.context.feature.add(key=name).value, values)
    return message.SerializeToString()


def _values(feature):
    kind = feature.WhichOneof("kind")
    return kind and list(getattr(feature, kind).value)


def parse(payload):
    """A list (None for no kind) for each feature, and `Steps` of those for each feature list."""
    message = SequenceExample.FromString(payload)
    parsed = {entry.key: _values(entry.value) for entry in message.context.feature}
    for entry in message.feature_lists.feature_list:
        parsed[entry.key] = Steps(map(_values, entry.value.feature))
    return parsed


def is_plain(payload):
    """Whether this is an Example or SequenceExample with nothing unknown or ambiguous in it."""
    try:
        message = SequenceExample.FromString(payload)
    except DecodeError:
        return False
    message.DiscardUnknownFields()
    features, lists = message.context.feature, message.feature_lists.feature_list
    kinds = [{step.WhichOneof("kind") for step in entry.value.feature} - {None} for entry in lists]
    return (
        message.ByteSize() == len(payload)
        and all(len(some) <= 1 for some in kinds)
        and all(entry.HasField("value") for entry in (*features, *lists))
        and not {entry.key for entry in features} & {entry.key for entry in lists}
    )


def checked(data):
    """`data` followed by its masked checksum."""
    crc = _core.crc32c(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def frame(record):
    """A dict or a payload, as the bytes of one record."""
    payload = example(record) if isinstance(record, dict) else record
    return checked(struct.pack("<Q", len(payload))) + checked(payload)


def payloads(data):
    """Yields the payload of each record in the bytes of a TFRecord file."""
    at = 0
    while at < len(data):
        (length,) = struct.unpack_from("<Q", data, at)
        yield data[at + 12 : at + 12 + length]
        at += 16 + length


def write_tfrecord(path, records):
    """Writes dicts as Examples (see `example`), and bytes as they are."""
    with open(path, "wb") as file:
        file.writelines(map(frame, records))
    return Path(path)


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def sized(number, data):
    """A length-delimited field, for spellings that protobuf reads and would not write."""
    return varint(number << 3 | 2) + varint(len(data)) + data
