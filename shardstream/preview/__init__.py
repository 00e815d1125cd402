"""What a notebook shows of a Dataset: its length, its fields and its first rows."""
