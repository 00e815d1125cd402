"""Gives a `transformers` model rows from `pack` so that it treats each document separately.

A model finds the documents from where `position_ids` restart, but only when it is given neither an
attention mask nor a cache. A causal loss also has the last token of each document predict the first
of the next, unless that label is ignored.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from shardstream.blocks.row_layout import POSITIONS, SEGMENTS
from shardstream.stages.warn_once import WarnOnce

_MASK, _IGNORED = "attention_mask", -100
_ROUNDING, _ROUNDING_WITH_EXPERTS = 1e-5, 0.02
"""The share of a change in one document's outputs that rounding may cause in the next's.

A mixture of experts groups tokens by expert, so one document changes how another's are rounded.
"""

_ATTEND = "The documents in a packed row will see each other, because {}. {}"
_USE_BATCHES = (
    "Use padded_batch or bucket_batch instead of pack, or accept it by dropping position_ids and "
    "segment_ids from the dataset."
)


class PackedInputs:
    """Corrects packed batches for one model, and warns if it cannot keep documents apart.

    `shifts_labels` is the Trainer's own finding that the loss is causal. `can_run` says whether
    this process can call the model by itself, which it cannot when the weights are sharded.
    """

    def __init__(self, model: Any, *, shifts_labels: bool, can_run: bool) -> None:
        self.model = model
        self._base = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._parameters = inspect.signature(self._base.forward).parameters
        self._known = isinstance(self._base, PreTrainedModel)
        names = {kind.__name__ for kind in type(self._base).__mro__}
        self._causal = shifts_labels or bool(names & {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()})
        self._can_run = can_run
        self._separates: bool | None = None
        self._warn_once = WarnOnce()

    def corrected(self, batch: Any, layout: Mapping[str, Any]) -> Any:
        """`batch` as the model needs it.

        `layout` has the rows' `position_ids`, and their `segment_ids` if the dataset kept them, as
        they were before any collator.
        """
        if not isinstance(batch, Mapping) or SEGMENTS in self._parameters:
            return batch  # A model that takes segment_ids makes its own mask.
        if not self._known:
            if POSITIONS in self._parameters and _has_padding_mask(batch):
                reason = "a transformers model ignores position_ids when it has an attention_mask"
                self._warn(reason, "If your model wraps one, do not pass the mask on to it.")
            return batch
        ids: Any = batch.get("input_ids")
        if not torch.is_tensor(ids):
            return batch
        if ids.numel() != layout[POSITIONS].numel():
            self._warn("data_collator changed the rows' length", "Use default_data_collator.")
            return batch
        batch, positions = dict(batch), layout[POSITIONS].reshape(ids.shape).long()
        batch["input_ids"] = ids.long()
        labels: Any = batch.get("labels")
        # Position 0 is a document's first token or padding. Segment 0 is padding alone.
        ignored_at_zero = positions if self._causal else layout.get(SEGMENTS)
        if ignored_at_zero is not None and _are_token_labels(labels, ids):
            ignored = ignored_at_zero.reshape(ids.shape) == 0
            batch["labels"] = labels.long().masked_fill(ignored, _IGNORED)
        if batch.get(_MASK) is None or _has_padding_mask(batch):
            self._separate(batch, positions)
        return batch

    def _separate(self, batch: dict[str, Any], positions: Any) -> None:
        """Leaves the mask to the model, if it can make one from `positions`."""
        if self._separates is None:
            self._separates = POSITIONS in self._parameters and self._passes_trial()
        if not self._separates:
            name = type(self._base).__name__
            self._warn(f"{name} does not separate them by position_ids", _USE_BATCHES)
            return
        batch.pop(_MASK, None)
        batch[POSITIONS] = positions
        batch.update(self._without_cache())
        if "flash" in str(self._base.config._attn_implementation) and len(positions) > 1:
            self._warn(
                "flash attention separates them only in a batch of one row",
                "Pack longer rows with a batch size of 1, or use attn_implementation='sdpa'.",
            )

    def _without_cache(self) -> dict[str, bool]:
        configs = self._base.config, self._base.config.get_text_config()
        caches = any(getattr(config, "use_cache", False) for config in configs)
        takes = any(
            p.name == "use_cache" or p.kind is p.VAR_KEYWORD for p in self._parameters.values()
        )
        return {"use_cache": False} if caches and takes else {}

    def _passes_trial(self) -> bool:
        """Whether changing the first of two packed documents leaves the second's outputs alone."""
        if not self._can_run:
            return self._causal
        modes = [(module, module.training) for module in self._base.modules()]
        self._base.eval()
        try:
            one, other = self._outputs([3, 4, 5, 6, 7, 8]), self._outputs([9, 10, 11, 6, 7, 8])
        except (TypeError, ValueError, IndexError, RuntimeError):
            return self._causal  # It needs other inputs too, such as images.
        finally:
            for module, training in modes:
                module.training = training
        if one.ndim != 3 or one.shape[1] != 6:
            return False  # It gives one result for the whole row.
        change = (one - other).abs()[0]
        settings = vars(self._base.config.get_text_config())
        experts = any("expert" in name and not name.startswith("_") for name in settings)
        rounding = _ROUNDING_WITH_EXPERTS if experts else _ROUNDING
        return bool(change[3:].max() <= rounding * change[:3].max())

    def _outputs(self, tokens: list[int]) -> Any:
        device = self._base.device
        inputs = {"input_ids": [tokens], POSITIONS: [[0, 1, 2, 0, 1, 2]]}
        tensors = {name: torch.tensor(rows, device=device) for name, rows in inputs.items()}
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            return self._base(**tensors, **self._without_cache())[0].float()

    def _warn(self, reason: str, remedy: str) -> None:
        self._warn_once(_ATTEND.format(reason, remedy), stacklevel=2)


def _are_token_labels(labels: Any, ids: Any) -> bool:
    return torch.is_tensor(labels) and labels.shape == ids.shape and not labels.is_floating_point()


def _has_padding_mask(batch: Mapping[str, Any]) -> bool:
    """A mask with more axes says which token sees which, so the user has seen to the documents."""
    return getattr(batch.get(_MASK), "ndim", None) == 2
