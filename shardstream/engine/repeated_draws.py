"""Warns when a function draws from a generator that it captured, which every worker repeats.

The trainer only looks whether there is such a generator. The workers see whether its state changes,
so one that is held and never drawn from gives no warning.
"""

from shardstream.stages.base import Stage, StageFlag
from shardstream.workers.captured import captured_generators, state_of


class GeneratorWatch:
    """Notes the states of the random generators that the stages' functions have captured.

    `imported` includes those that belong to modules which the functions import.
    """

    def __init__(self, stages: list[Stage], imported: bool = True) -> None:
        self._watched = [
            (stage.call, found.value, state_of(found.value))
            for stage in stages
            if StageFlag.USER in stage.own_flags
            for found in captured_generators(getattr(stage, "fn", getattr(stage, "items", None)))
            if imported or not found.imported
        ]

    def __bool__(self) -> bool:
        return bool(self._watched)

    def message(self) -> str | None:
        """The warning, the first time that a generator is found to have been drawn from."""
        for call, generator, state in self._watched:
            if state_of(generator) != state:
                self._watched = []
                kind = type(generator)
                return (
                    f"{call} draws from a {kind.__module__.partition('.')[0]} {kind.__name__} that "
                    "was made outside the function. Every worker starts from its own copy, so the "
                    "same numbers come again on other workers and ranks, and after a resume. Use "
                    "random_map(lambda element, rng: ...), or draw from the global generators "
                    "under map(fn, seed=)."
                )
        return None
