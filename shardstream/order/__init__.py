"""The integer arithmetic of shuffles, splits, mixes and ranks. It maps positions to positions.

No result here may ever change, because stored checkpoints and splits rely on it.
"""
