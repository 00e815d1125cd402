"""Positions mapped to positions by integer arithmetic.

Every result here is part of the stored contract: checkpoints and splits rely on it never changing.
"""
