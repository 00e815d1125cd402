"""What the mixin needs of the Trainer, in a form that also suits versions that lack it."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss


@contextmanager
def never_skipping_batches_of(kind: type) -> Iterator[None]:
    """Keeps a resumed Trainer from skipping the first batches of a loader of this class.

    A Trainer without `get_resumed_dataloader` calls Accelerate's `skip_first_batches` directly,
    which takes only a DataLoader. With no method to override, that name is replaced meanwhile.
    """
    module: Any = import_module("transformers.trainer")
    if hasattr(module.Trainer, "get_resumed_dataloader"):
        yield
        return
    skip = module.skip_first_batches

    def skip_unless_resumed(loader: Any, *args: Any, **kwargs: Any) -> Any:
        return loader if isinstance(loader, kind) else skip(loader, *args, **kwargs)

    module.skip_first_batches = skip_unless_resumed
    try:
        yield
    finally:
        module.skip_first_batches = skip


def context_parallel_size(trainer: Any) -> int:
    """How many processes share each sequence. The Trainer has a method for it from version 5."""
    if hasattr(trainer, "get_cp_size"):
        return int(trainer.get_cp_size())
    config = getattr(trainer.accelerator, "parallelism_config", None)
    return 1 if config is None else int(config.cp_size)


def loss_shifts_labels(trainer: Any) -> bool:
    """Whether the model's loss has each position predict the next one's label."""
    if hasattr(trainer, "_loss_shifts_labels"):
        return bool(trainer._loss_shifts_labels)
    model = trainer.model  # A PEFT wrapper passes these attributes on.
    causal = LOSS_MAPPING.get(getattr(model, "loss_type", "")) is ForCausalLMLoss
    return causal and not getattr(model.config, "is_encoder_decoder", False)
