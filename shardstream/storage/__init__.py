"""Access to the bytes of files. It knows nothing of records or formats.

`filesystem`, `local` and `remote` list and read files. `raw_reader` reads one file's bytes as they
are stored, and `decoded_reader` its "plain" bytes: decompressed, and in UTF-8. `cache` keeps plain
bytes on the local disk, and `atomic` writes files safely.
"""
