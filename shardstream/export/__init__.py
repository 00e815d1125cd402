"""Writing a new corpus: its files, and the folder that appears whole or not at all."""
