"""Finds the Trainer's arguments that have no effect on a shardstream dataset."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from transformers import DataCollatorWithPadding, default_data_collator

import shardstream as ss
from shardstream.dataset import stage_of
from shardstream.engine.rank_share import gives_batches, per_rank_batch
from shardstream.stages.base import Stage

Ignored = Iterator[tuple[str, str]]
"""Each argument that is ignored, with what to do instead."""


def ignored_arguments(trainer: Any, source: Any, *, training: bool) -> Ignored:
    """The arguments that cannot be honoured for `source`, which is a Dataset or a Loader."""
    args, config = trainer.args, trainer.args.accelerator_config
    strategy = getattr(args, "train_sampling_strategy", "random")
    if training and strategy not in ("random", "sequential"):
        yield f"train_sampling_strategy={strategy!r}", "End the dataset with bucket_batch instead."
    if training and getattr(args, "group_by_length", False):
        yield "group_by_length", "End the dataset with bucket_batch instead."
    if training and args.data_seed is not None:
        yield "data_seed", "Give the seed to the dataset's shuffle(seed=) instead."
    if config.split_batches and args.world_size > 1:
        yield "split_batches", "Batch sizes are per rank, so divide yours by the number of ranks."
    if config.dispatch_batches:
        yield "dispatch_batches", "Each rank reads its own share, so leave it out."
    if getattr(args, "dataloader_multiprocessing_context", None) and args.device.type != "mps":
        yield "dataloader_multiprocessing_context", "The loader starts its own workers."
    if not training and args.eval_use_gather_object and args.world_size > 1:
        yield "eval_use_gather_object", "Only tensors are gathered, so have the model return those."
    if isinstance(source, ss.Loader):
        for name, option in ("num_workers", "workers"), ("prefetch_factor", "prefetch"):
            if getattr(args, f"dataloader_{name}"):
                yield f"dataloader_{name}", f"Give the Loader {option}= instead."
    if gives_batches(root := _root(source)):
        yield from _ignored_for_batches(trainer, root, training=training)


def _ignored_for_batches(trainer: Any, root: Stage, *, training: bool) -> Ignored:
    """The arguments that only apply when the Trainer makes the batches."""
    args, batch = trainer.args, per_rank_batch(root)
    remedy = "The dataset already ends in batches. Leave out the argument, or the batching."
    name = f"per_device_{'train' if training else 'eval'}_batch_size"
    default = next(field.default for field in fields(args) if field.name == name)
    if batch and getattr(args, name) not in (default, batch.size):
        yield f"{name}={getattr(args, name)}", remedy
    if not training:
        return
    if args.auto_find_batch_size:
        yield "auto_find_batch_size", remedy
    if args.dataloader_drop_last and not (batch and batch.drop_last):
        yield "dataloader_drop_last", "Give the dataset's batch drop_last=True instead."
    collator = trainer.data_collator
    chosen = collator is not default_data_collator and type(collator) is not DataCollatorWithPadding
    if chosen and not _collates_evaluation(trainer.eval_dataset):
        yield "data_collator", remedy


def _collates_evaluation(datasets: Any) -> bool:
    if isinstance(datasets, dict):
        return any(map(_collates_evaluation, datasets.values()))
    if isinstance(datasets, ss.Dataset | ss.Loader):
        return not gives_batches(_root(datasets))
    return datasets is not None


def _root(source: Any) -> Stage:
    return source._root if isinstance(source, ss.Loader) else stage_of(source, "The Trainer")
