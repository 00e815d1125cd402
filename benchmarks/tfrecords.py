"""TFRecord files by way of protobuf and google-crc32c, which spares a process TensorFlow."""

import struct

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, message_factory, text_format

_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "Bytes"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Floats"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Ints"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type { name: "Feature"
  field { name: "bytes_list" number: 1 type_name: "Bytes" }
  field { name: "float_list" number: 2 type_name: "Floats" }
  field { name: "int64_list" number: 3 type_name: "Ints" } }
message_type { name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type_name: "Feature" } }
message_type { name: "Features"
  field { name: "feature" number: 1 label: LABEL_REPEATED type_name: "Entry" } }
message_type { name: "Example"
  field { name: "features" number: 1 type_name: "Features" } }
"""
Example = message_factory.GetMessages(
    [text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())]
)["Example"]


def _checksum(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def encode(record):
    """One framed Example, with its features in the record's order."""
    example = Example()
    for name, value in record.items():
        feature = example.features.feature.add(key=name).value
        values = value if isinstance(value, list) else [value]
        if isinstance(values[0], str):
            feature.bytes_list.value.extend(text.encode() for text in values)
        elif isinstance(values[0], float):
            feature.float_list.value.extend(values)
        else:
            feature.int64_list.value.extend(values)
    payload = example.SerializeToString()
    length = struct.pack("<Q", len(payload))
    return length + _checksum(length) + payload + _checksum(payload)


def payloads(path):
    with open(path, "rb", buffering=1 << 20) as file:
        while header := file.read(12):
            payload = file.read(int.from_bytes(header[:8], "little"))
            if _checksum(header[:8]) != header[8:] or _checksum(payload) != file.read(4):
                raise ValueError(f"{path}: a checksum is wrong.")
            yield payload


def decode(payload):
    """The `id`, `tokens` and `label` of an Example."""
    features = {entry.key: entry.value for entry in Example.FromString(payload).features.feature}
    label = features["label"]
    return {
        "id": features["id"].int64_list.value[0],
        "tokens": np.asarray(features["tokens"].int64_list.value),
        "label": (label.int64_list.value or label.float_list.value)[0],
    }
