"""What the fuzzers of formats with an index share."""

import io

import numpy as np

from shardstream.formats.interface import Records


def decode_all(format, scan, data: bytes, index: bytes) -> list:
    """The elements of the file `data`, of which `scan` was made."""
    elements, spec = [], format.spec(format.merge([scan.survey]))
    for section in scan.sections:
        bounds = format.bounds(io.BytesIO(index), scan.context, len(elements), section.rows)
        which = np.zeros(section.rows, np.int64)
        records = Records([memoryview(data)], [scan.context], which, bounds[:-1], bounds[1:])
        elements += format.decode_records(records, spec).elements()
    return elements
