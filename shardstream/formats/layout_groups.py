"""Decoding records from files that are laid out differently, such as CSVs with other columns."""

from collections.abc import Callable, Hashable

import numpy as np

from shardstream.blocks.columns import Block
from shardstream.blocks.concatenate import scatter
from shardstream.formats.interface import Context, Records


def decode_by_layout(
    records: Records,
    layout_of: Callable[[Context], Hashable],
    decode: Callable[[Records, Context], Block],
) -> Block:
    """Decodes the records in one group for each layout, and puts them back in their order.

    `layout_of` is given a file's context, and its result is equal for files that can be decoded
    together. `decode` is given a group's records and the context of one of their files.
    """
    contexts = records.contexts
    if contexts.count(contexts[0]) == len(contexts):
        return decode(records, contexts[0])
    firsts: dict[Hashable, int] = {}
    groups = [firsts.setdefault(layout_of(context), at) for at, context in enumerate(contexts)]
    if len(firsts) == 1:
        return decode(records, contexts[0])
    blocks, output_rows, group_of_record = [], [], np.array(groups)[records.which]
    for first in firsts.values():
        rows = np.flatnonzero(group_of_record == first)
        group = Records(records.buffers, contexts, *(column[rows] for column in records[2:]))
        blocks.append(decode(group, contexts[first]))
        output_rows.append(rows)
    return scatter(blocks, output_rows)
