"""The stage behind `decode_image` and `decode_audio`, which turns a field's files into arrays.

It needs no optional library. Those are imported by the decoders, in `images.py` and `audio.py`.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from shardstream.blocks.columns import Allocate, Array, Block, Dense, Objects, Struct
from shardstream.blocks.concatenate import join, scatter
from shardstream.blocks.spec import Field, Spec
from shardstream.errors import ElementError, UnknownFieldError
from shardstream.stages.base import Answers, Epoch, Request, Stage, StageFlag
from shardstream.stages.chain import PIECE_BYTES, OneToOne, Piece
from shardstream.stages.failures import Catching, Failed
from shardstream.stages.functions import element_keys
from shardstream.stages.on_error import OnError

_UNSIZED_PIECE = 8
"""How many elements a piece has, where the size of each is not known before it is decoded."""


@dataclass(frozen=True)
class Decoder:
    """The settings for decoding one kind of file, and the code that does it."""

    method: ClassVar[str]
    """The name of the Dataset method that uses it."""

    @property
    def result(self) -> Field:
        """The dtype and shape of a decoded file."""
        raise NotImplementedError

    def decode(self, data: bytes, key: int, out: Array | None) -> Array:
        """Decodes a file, into `out` if the result has a fixed shape. `key` seeds any draws."""
        raise NotImplementedError


class Decode(OneToOne):
    """Replaces the file in one field by its decoded array, and leaves the other columns alone."""

    field: Any
    decoder: Decoder
    seed: int | None
    """None if the decoder draws nothing."""
    catches: bool
    """Whether a broken file gives a `Failed`, for `on_error`, and does not raise."""

    @property
    def call(self) -> str:
        return f"{self.decoder.method}({self.field!r})"

    @property
    def order_key(self) -> tuple[Any, ...]:
        return () if self.seed is None else (self.decoder.method, self.seed)

    @property
    def own_flags(self) -> StageFlag:
        """It counts as a user's function, being as slow as one and making elements as large."""
        return StageFlag.USER if self.seed is None else StageFlag.USER | StageFlag.RANDOM

    @cached_property
    def spec(self) -> Spec | None:
        spec = self.input.spec
        if spec is None or getattr(spec, "dtype", None) is object:
            return None
        if not isinstance(spec, dict) or self.field not in spec:
            raise UnknownFieldError.among(self.field, spec if isinstance(spec, dict) else ())
        return {**spec, self.field: self.decoder.result}

    def with_fields(self, names: Collection[Any]) -> Stage:
        # A stream must still decode: a later shuffle's order depends on its elements' sizes.
        if self.field not in names and not self.catches and self.length is not None:
            return self.input.with_fields(names)
        needed = tuple(dict.fromkeys([*names, self.field]))
        return self.with_inputs([self.input.with_fields(needed)])

    def process(self, pieces: Iterable[Piece], epoch: Epoch) -> Iterator[Piece]:
        step = PIECE_BYTES // int(np.prod(self._shape)) + 1 if self._shape else _UNSIZED_PIECE
        parts = (
            piece.slice(start, min(start + step, len(piece.block)))
            for piece in pieces
            for start in range(0, len(piece.block), step)
        )
        return self._decoded(parts, epoch, np.empty)

    def finish(self, request: Request, answers: Answers) -> Block:
        piece, allocate = Piece(answers[0][1], request.positions), request.destination.allocate
        return join([block for block, _ in self._decoded([piece], request.epoch, allocate)])

    @cached_property
    def _shape(self) -> tuple[int, ...]:
        """The shape of every result, or () if it varies."""
        shape = self.decoder.result.shape
        return () if None in shape else tuple(filter(None, shape))

    def _decoded(
        self, pieces: Iterable[Piece], epoch: Epoch, allocate: Allocate
    ) -> Iterator[Piece]:
        key = element_keys(self, self.decoder.method, self.seed or 0, epoch.draw)
        for piece in pieces:
            for block, positions in self.apply_to_columns(lambda block: block, piece, epoch):
                yield from self._decoded_piece(Piece(block, positions), key, epoch, allocate)

    def _decoded_piece(
        self, piece: Piece, key: Callable[[int], int], epoch: Epoch, allocate: Allocate
    ) -> Iterator[Piece]:
        """Decodes elements of one structure. Results of a fixed shape go straight into a batch."""
        (block, positions), decode = piece, Catching(self._decode)
        fields = block.fields if isinstance(block, Struct) and block.kind is dict else {}
        count, dtype = len(block), self.decoder.result.dtype
        values = fields[self.field].elements() if self.field in fields else [None] * count
        out = allocate((count, *self._shape), dtype) if self._shape else None
        results: list[Any] = []
        for row, position in enumerate(positions.tolist()):
            result = decode(fields, values[row], key(position), None if out is None else out[row])
            if isinstance(result, Failed) and not self.catches:
                break
            results.append(result)
        if done := len(results):
            column = Objects(results) if out is None else Dense(out[:done])
            others = {name: other.slice(0, done) for name, other in fields.items()}
            decoded = Struct({**others, self.field: column}, done)
            yield Piece(_with_failures(decoded, results), positions[:done])
        if done < count:
            self.annotate_error(result.error, positions[done], epoch)
            raise result.error

    def _decode(self, names: Collection[Any], value: Any, key: int, out: Array | None) -> Array:
        if self.field not in names:
            raise UnknownFieldError.among(self.field, names)
        data = _file_in(self.field, value)
        try:
            return self.decoder.decode(data, key, out)
        except MemoryError:
            raise
        except Exception as error:  # The libraries raise all kinds of error on damaged files.
            reason = str(error).rstrip(".")
            raise ElementError(f"Cannot decode field {self.field!r}: {reason}.") from error


def decoding(
    input: Stage, field: Any, decoder: Decoder, seed: int | None, errors: OnError
) -> Stage:
    """The stages that decode `field`, and deal with broken files as `errors` says."""
    return errors.after(Decode(input, field, decoder, seed, errors.action != "raise"))


def _with_failures(block: Block, results: list[Any]) -> Block:
    """The block, with each `Failed` among the results in the place of its whole element."""
    failed = np.array([isinstance(result, Failed) for result in results])
    if not failed.any():
        return block
    good, bad = np.flatnonzero(~failed), np.flatnonzero(failed)
    return scatter([block.take(good), Objects(results).take(bad)], [good, bad])


def _file_in(field: Any, value: Any) -> bytes:
    """The file that a field holds, as bytes or as the hub's `{"bytes", "path"}`."""
    if isinstance(value, Mapping) and "bytes" in value:
        value = value.get("path") if value["bytes"] is None else value["bytes"]
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if value is None:
        raise ElementError(f"Field {field!r} is null or missing in this element.")
    remedy = ""
    if isinstance(value, str):
        remedy = " If that is a path, read the file in a map first."
    elif isinstance(value, list):
        remedy = " Decode before batch, and unbatch a list of files first."
    raise ElementError(f"Field {field!r} holds {type(value).__name__}, not a file's bytes.{remedy}")
