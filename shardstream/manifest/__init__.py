"""The manifest, and the reading of records by their positions in it."""
