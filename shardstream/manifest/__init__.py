"""The stored manifest: its file format, and how it is written and looked up.

`indexer/` builds manifests, and `reading/` uses them to read records.
"""
