"""Lets the tests of the `transformers` Trainer run on each version that is supported."""

from dataclasses import fields

import pytest

ADDED_IN_VERSION_5 = {"enable_jit_checkpoint", "train_sampling_strategy", "use_cache"}


def training_arguments(folder, **arguments):
    """Skips the test if it needs an argument that the installed version does not have yet."""
    from transformers import TrainingArguments

    absent = ADDED_IN_VERSION_5 - {field.name for field in fields(TrainingArguments)}
    if needed := absent & set(arguments):
        pytest.skip(f"this transformers has no {', '.join(needed)}")
    return TrainingArguments(str(folder), **arguments)
