"""The stage that reduces each element to the hashes of its keys, for a split."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from shardstream.blocks.choosing import check_names
from shardstream.blocks.columns import Dense
from shardstream.blocks.hashing import key_hash
from shardstream.blocks.spec import fields_of
from shardstream.errors import UnknownFieldError
from shardstream.stages.base import Epoch, Stage, Trait
from shardstream.stages.local import Piece, Transform


class Keys(Transform):
    keys: Sequence[Any]
    """Each a function, a field's name, or a list of names."""

    @property
    def call(self) -> str:
        return "the key of a split"

    @property
    def adds(self) -> Trait:
        return Trait.USER if any(map(callable, self.keys)) else Trait(0)

    def flow(self, pieces: Iterable[Piece], epoch: Epoch) -> Iterator[Piece]:
        for block, origins in pieces:
            hashes: list[list[int]] = []
            try:
                for element in block.elements():
                    hashes.append([key_hash(_value(element, key)) for key in self.keys])
            except Exception as error:
                self.blame(error, origins[len(hashes)], epoch)
                raise
            yield Piece(Dense(np.array(hashes, np.uint64)), origins)


def _value(element: Any, key: Any) -> Any:
    if callable(key):
        return key(element)
    if isinstance(key, list | tuple):
        return [_value(element, name) for name in key]
    fields = dict(enumerate(element)) if isinstance(element, tuple) else element
    if isinstance(fields, Mapping):
        if key in fields:
            return fields[key]
        outer, _, inner = str(key).partition(".")
        if inner and outer in fields:
            return _value(fields[outer], inner)
    raise UnknownFieldError.among(key, fields if isinstance(fields, Mapping) else ())


def keys_of(stage: Stage, keys: Sequence[Any]) -> Stage:
    """Decodes only the fields that the keys name."""
    if isinstance(stage.spec, dict) and not any(map(callable, keys)):
        names = [n for key in keys for n in (key if isinstance(key, list | tuple) else [key])]
        tops = dict.fromkeys(n if n in stage.spec else str(n).partition(".")[0] for n in names)
        check_names((path for path, _ in fields_of(stage.spec)), list(tops))
        stage = stage.narrowed(list(tops))
    return Keys(stage, keys)
