"""Bytes: where they are kept, how they are compressed, and the cache of those made plain."""
