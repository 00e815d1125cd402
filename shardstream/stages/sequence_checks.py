"""Warnings for padding, packing and cutting that would spoil a field without any error.

No message holds anything that differs between elements, so the Loader can tell that several
workers give the same warning, and shows it once.

The functions below the class guess what a field is for (a mask, labels, an image) from its name and
shape. The guesses only decide whether to warn. No result depends on them.
"""

import re
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

import numpy as np

from shardstream.blocks.columns import Array, Block, Dense, Indices, Lists, Nullable, Objects
from shardstream.blocks.destination import Prepadded
from shardstream.blocks.field_options import is_named, option_for
from shardstream.blocks.padding import Length, Padding
from shardstream.blocks.spec import Path, Spec, dotted, fields_of, label
from shardstream.blocks.structure import is_numeric, leaves, sequences
from shardstream.blocks.values import Kind, kind_of
from shardstream.errors import ElementError
from shardstream.stages.warn_once import WarnOnce

Sequences = Mapping[Path, Lists]

_IGNORED = -100
"""The label that PyTorch's and Hugging Face's losses skip."""

_CHANNELS = (1, 3, 4)


class SequenceChecks:
    """Watches the sequences that pass through one stage, and gives each warning once.

    `spec` is that of the stage's input. Without one, a field counts as being of fixed length once
    `evidence` elements have agreed on it.
    """

    def __init__(self, call: str, spec: Spec | None, evidence: int = 64) -> None:
        """`call` names the stage, and begins every warning."""
        self._call, self._evidence = call, evidence
        shapes = {path: field.shape for path, field in fields_of(spec or {}) if field.shape}
        self._fixed = {path for path, shape in shapes.items() if shape[0] is not None}
        self._varying = set(shapes) - self._fixed
        self._regular = spec is not None and not any(
            field.nullable or field.dtype is object for _, field in fields_of(spec)
        )
        """Whether every element is known to have every field, and of one type."""
        self._passed_for_good: set[tuple[Path, ...]] = set()
        """The sets of fields that have passed `check_padding` for good, so it can skip them."""
        self._first_lengths: dict[Path, int] = {}
        self._seen = 0
        self._numeric_in_some: set[Path] = set()
        self._numeric_in_all: set[Path] | None = None
        self._settled: set[tuple[str, Path]] = set()
        """Each check and field that need not be tried again, since it has passed or failed."""
        self._warn_once = WarnOnce()

    def warn(self, message: str) -> None:
        """Warns with the stage's name and then `message`, unless it has done so before."""
        self._warn_once(f"{self._call} {message}", stacklevel=2)

    def check_truncation(self, path: Path, sizes: Any, limit: Length, truncate: Any) -> None:
        """Raises or warns, as `truncate` says, if any of `sizes` is past `limit`.

        If there is a limit for each of several axes, the last axis of `sizes` runs over those.
        """
        if not np.greater(sizes, limit).any():
            return
        longest = (
            np.max(sizes)
            if isinstance(limit, int)
            else tuple(np.atleast_2d(sizes).max(axis=0).tolist())
        )
        if truncate is False:
            raise ElementError(
                f"With truncate=False, {label(path)} of length {longest} does not fit in "
                f"{limit}. Allow more, filter it out, or pass truncate='right' or 'left'."
            )
        if not truncate:
            self.warn(
                "is cutting longer sequences on the right. Say so with truncate='right', or "
                "choose 'left' or False."
            )

    def check_irregular(
        self, block: Block, chosen: Sequences, verb: str, replaced: Collection[Path] = ()
    ) -> None:
        """Warns of fields that are sequences of numbers in only some of the elements."""
        if self._regular:
            return
        found = dict(leaves(block))
        odd = {p for p in found if p not in chosen and _is_flawed_sequence(found[p])}
        if self._numeric_in_all is None:
            self._numeric_in_all = set(chosen)
        self._numeric_in_all.intersection_update(chosen)
        # An empty list passes for numbers, whatever the field holds elsewhere.
        self._numeric_in_some.update(
            p for p in chosen if p not in self._numeric_in_some and len(chosen[p].items)
        )
        for path in odd | (self._numeric_in_some - self._numeric_in_all):
            if path not in replaced:
                self.warn(
                    f"cannot {verb} {label(path)} with the others: in some elements it is null, "
                    "absent or not all numbers. Give it a value in each, with defaults= in "
                    "ss.open or with map, or leave it out with select."
                )

    def check_padding(
        self,
        targets: Mapping[Path, tuple[Lists, Length]],
        padding: Padding,
        named: Any,
        remedy: str,
    ) -> None:
        """Warns if padding would spoil a mask, the labels or an image beside the sequences.

        `targets` has each field's sequences and new length. `named` is the user's length option: a
        field that it names is meant to be padded. `remedy` ends the warning about an image.
        """
        if len(targets) < 2 or tuple(targets) in self._passed_for_good:
            return
        replaced = padding.mask_paths(targets)
        chosen = {path: rows for path, (rows, _) in targets.items() if path not in replaced}
        self.check_shared_value("value", padding.value, chosen)
        self._note_lengths(chosen)
        for path, rows in chosen.items():
            sizes, length = padding.sizes(rows), targets[path][1]
            if self._lacks_ignored_label(path, chosen, padding) and (sizes < length).any():
                self._warn_of_labels(path, "value")
            if self._seems_fixed_array(path, chosen) and (sizes != length).any():
                options = (named, *padding.options)
                if not any(isinstance(o, Mapping) and is_named(path, o) for o in options):
                    self._warn_of_array(path, remedy, padding.axes(path) == (0,))
        if all(
            path in self._varying
            and len(_inner_shape(rows)) != 2
            and len(rows.items)
            and ("labels", path) in self._settled
            for path, rows in chosen.items()
        ):
            self._passed_for_good.add(tuple(targets))

    def check_images(self, chosen: Sequences, remedy: str) -> None:
        """Warns of an image that is cut along with a sequence that happens to be as long."""
        if len(chosen) > 1:
            self._note_lengths(chosen)
            for path, rows in chosen.items():
                if len(_inner_shape(rows)) == 2 and self._seems_fixed_array(path, chosen):
                    self._warn_of_array(path, remedy)

    def check_shared_value(self, option: str, value: Any, chosen: Sequences) -> None:
        """Warns if one value, meant for the tokens, also goes into a mask or the token types."""
        if len(chosen) < 2 or not isinstance(value, Real):
            return
        for path in chosen:
            if (option, path) in self._settled:
                continue
            expected = int(option in ("bos", "eos"))
            if _is_token_types(path):
                expected = 0
            elif not _is_mask(path) and not self._holds_flags(path, value, chosen):
                if len(_values_of(chosen[path])):
                    self._settled.add((option, path))
                continue
            self._settled.add((option, path))
            others = (p for p in chosen if not (_is_mask(p) or _is_token_types(p)))
            tokens = next((other for other in others if other != path), None)
            if tokens is not None and value != expected:
                self.warn(
                    f"writes {option}={value!r} into {label(path)} too, which does not hold "
                    f"tokens. Give each field its own, as in {option}="
                    f"{{{dotted(tokens)!r}: {value!r}, {dotted(path)!r}: {expected}}}."
                )

    def check_filled_labels(self, value: Any, chosen: Sequences) -> None:
        """Warns if `value` goes into labels whose loss is sure to skip only -100."""
        for path in chosen:
            if _are_unprotected_labels(path, chosen, value) and _skips_only_ignored(path, chosen):
                self._warn_of_labels(path, "value")

    def check_left_out(
        self, block: Block, numeric: Sequences, packed: Sequences, lengths: Indices
    ) -> None:
        """Warns of sequences that seem to belong to the documents, and are not packed."""
        if lengths.any():
            self.check_irregular(block, numeric, "pack")
        for path in numeric.keys() - packed.keys():
            as_long = np.count_nonzero(numeric[path].lengths == lengths)
            per_token = _is_mask(path) or _name_of(path) == "input_ids"
            if per_token or 2 * as_long >= max(len(lengths), 2) or all(map(_is_mask, packed)):
                self.warn(
                    f"leaves out {label(path)}, which has one length in every element while "
                    f"{label(next(iter(packed)))} varies. If they belong together, mend the "
                    "elements where their lengths differ, with map. If not, leave it out with "
                    "select."
                )

    def check_packing(self, options: Mapping[str, Any], packed: Sequences) -> None:
        """Warns if one of the values of `pack` goes into a field for which it was not meant."""
        for option, value in options.items():
            self.check_shared_value(option, value, packed)
        self.check_images(packed, "Leave {} out with select.")
        for path, rows in packed.items():
            if not _are_unprotected_labels(path, packed, options["value"]):
                continue
            # Labels that never use -100 may be meant for a loss that reads `segment_ids`.
            if option_for(options["start"], path) == _IGNORED or _has_ignored_label(rows):
                self._warn_of_labels(path, "value")
            elif _are_for_transformers(path, packed):
                for option in "bos", "eos":
                    if isinstance(options[option], Mapping) and not is_named(path, options[option]):
                        self._warn_of_labels(path, option)

    def _warn_of_labels(self, path: Path, option: str) -> None:
        self.warn(
            f"fills {label(path)} with a value that a loss takes for a real label. Pass {option}="
            f"{{{dotted(path)!r}: {_IGNORED}, ...}}, or name there the value that you mean."
        )

    def _lacks_ignored_label(self, path: Path, chosen: Sequences, padding: Padding) -> bool:
        """Whether these are labels whose padding nothing will keep out of the loss."""
        if ("labels", path) in self._settled:
            return False
        if not _are_unprotected_labels(path, chosen, padding.value) or padding.mask_name(path):
            self._settled.add(("labels", path))
            return False
        return _skips_only_ignored(path, chosen)

    @staticmethod
    def _holds_flags(path: Path, value: Any, chosen: Sequences) -> bool:
        """Whether a field of any name has only zeros and ones, beside one with larger values."""

        def only_flags(rows: Lists) -> bool:
            values = _values_of(rows)  # A decoder may have padded them already.
            return bool(((values == 0) | (values == 1) | (values == value)).all())

        if not (isinstance(value, Real) and float(value) > 1) or _is_labels(path):
            return False
        filled = [rows for rows in chosen.values() if rows.lengths.any()]
        rows = chosen[path]
        aligned = (other for other in filled if (other.lengths == rows.lengths).all())
        return only_flags(rows) and not all(map(only_flags, aligned))

    def _note_lengths(self, chosen: Sequences) -> None:
        """Records which fields have varied in length so far, and how many elements were seen."""
        for path, rows in chosen.items():
            if path not in self._varying:
                lengths = rows.lengths
                if (lengths != self._first_lengths.setdefault(path, int(lengths[0]))).any():
                    self._varying.add(path)
        self._seen += max(map(len, chosen.values()), default=0)

    def _seems_fixed_array(self, path: Path, chosen: Sequences) -> bool:
        """Whether a field seems to be an image or a vector that lies beside the real sequences."""
        rows, constant = chosen[path], path not in self._varying
        inner = _inner_shape(rows)
        if not constant and len(inner) != 2:
            return False
        others = {other: column for other, column in chosen.items() if other != path}
        apart = [column for column in others.values() if (column.lengths != rows.lengths).any()]
        if _is_image_like(rows, constant):
            in_bytes = len(inner) == 2 and _values_of(rows).dtype == "uint8"
            if not all(map(_inner_shape, others.values() if in_bytes else apart)):
                return True
        sure = path in self._fixed or self._seen >= self._evidence
        unlike = not _is_token_like(rows) and any(map(_is_token_like, apart))
        others_vary = not self._varying.isdisjoint(others)
        return constant and sure + unlike + others_vary >= 2

    def _warn_of_array(self, path: Path, remedy: str, first_axis: bool = True) -> None:
        axis = "the first axis" if first_axis else "the shape"
        self.warn(
            f"changes {axis} of {label(path)}, which looks like an image or another array "
            f"of fixed size, and not like a sequence. {remedy.format(repr(dotted(path)))}"
        )


def _are_unprotected_labels(path: Path, chosen: Sequences, value: Any) -> bool:
    """Whether these are labels that have neither a loss mask nor a padding value of their own."""
    if not (_is_labels(path) and _is_token_like(chosen[path])):
        return False
    if any(_is_mask(other) and "attention" not in _name_of(other) for other in chosen):
        return False
    fill = option_for(value, path)
    return fill is None or (
        not isinstance(value, Mapping) and isinstance(fill, Real) and not fill < 0
    )


def _skips_only_ignored(path: Path, chosen: Sequences) -> bool:
    """Whether the loss of these labels seems to skip -100, and so no other value."""
    return _are_for_transformers(path, chosen) or _has_ignored_label(chosen[path])


def _are_for_transformers(path: Path, chosen: Collection[Path]) -> bool:
    """Whether the fields are named as for a Hugging Face model, whose loss skips only -100."""
    return path[-1:] == ("labels",) and (*path[:-1], "input_ids") in chosen


def _has_ignored_label(rows: Lists) -> bool:
    """Whether the labels already use -100 for values that the loss should skip."""
    return bool(_values_of(rows).min(initial=0) == _IGNORED)


def _name_of(path: Path) -> str:
    return str(path[-1]).lower() if path else ""


def _is_mask(path: Path) -> bool:
    return bool(re.search(r"(^|_)masks?$", _name_of(path)))


def _is_token_types(path: Path) -> bool:
    return bool(re.search(r"(^|_)(type_ids|token_types?|segment_ids)$", _name_of(path)))


def _is_labels(path: Path) -> bool:
    return bool(re.search(r"(^|_)(label|target)(s|_ids)?$", _name_of(path)))


def _values_of(rows: Lists) -> Array:
    assert isinstance(rows.items, Dense)
    return rows.items.array


def _inner_shape(rows: Lists) -> tuple[int, ...]:
    """The shape of one step of the sequences."""
    return () if isinstance(rows, Prepadded) else _values_of(rows).shape[1:]


def _is_token_like(rows: Lists) -> bool:
    """Whether these are flat sequences of integers."""
    return _values_of(rows).dtype.kind in "biu" and not _inner_shape(rows)


def _is_image_like(rows: Lists, of_one_length: bool) -> bool:
    """Whether the arrays have an image's shape, with the channels last, first or left out."""
    inner = _inner_shape(rows)
    in_bytes = _values_of(rows).dtype == np.uint8
    if len(inner) == 2 and inner[1] in _CHANNELS:
        return in_bytes or of_one_length
    if len(inner) == 2:
        return of_one_length and rows.lengths[0] in _CHANNELS
    return len(inner) == 1 and in_bytes and of_one_length


def _is_flawed_sequence(leaf: Block) -> bool:
    """Whether a field that cannot be padded as numeric sequences still seems to be meant as such.

    That is so if it is null or absent in some record, or if some record has a null among its
    numbers, or a value of another type.
    """
    if isinstance(leaf, Nullable):
        if isinstance(leaf.values, Objects):
            return _is_flawed_sequence(leaf.values)
        return is_numeric(sequences(leaf.values))
    return isinstance(leaf, Objects) and any(map(_has_numbers, leaf.slice(0, min(len(leaf), 4))))


def _has_numbers(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and value.dtype.kind in "biufc"
    if not isinstance(value, list):
        return False
    kinds = {kind_of(type(item)) for item in value[:8] if item is not None}
    return kinds == {Kind.NUMBER}
