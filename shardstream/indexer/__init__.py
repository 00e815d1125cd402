"""From a source to its manifest: finding the files, and scanning those that are new."""
