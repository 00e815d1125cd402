"""Hypothesis strategies for Arrow types, each paired with a strategy for its values."""

import pyarrow as pa
from hypothesis import strategies as st

LEAVES = st.sampled_from(
    [
        (pa.int8(), st.integers(-128, 127)),
        (pa.uint64(), st.integers(0, 2**64 - 1)),
        (pa.float32(), st.floats(width=32, allow_nan=False)),
        (pa.bool_(), st.booleans()),
        (pa.string(), st.text(max_size=3)),
        (pa.dictionary(pa.int32(), pa.string()), st.sampled_from(["a", "b"])),
        (pa.large_binary(), st.binary(max_size=3)),
        (pa.binary(2), st.binary(min_size=2, max_size=2)),
        (pa.date32(), st.dates()),
        (pa.null(), st.none()),
    ]
)


def nested(inner):
    def as_list(pair):
        return pa.list_(pair[0]), st.lists(pair[1], max_size=3)

    def as_pair(pair):
        return pa.large_list(pair[0]), st.lists(pair[1], min_size=2, max_size=2)

    def as_struct(pair):
        return pa.struct([("k", pair[0])]), st.fixed_dictionaries({"k": pair[1]})

    def as_nullable(pair):
        return pair[0], st.none() | pair[1]

    return st.one_of(inner.map(change) for change in (as_list, as_pair, as_struct, as_nullable))
