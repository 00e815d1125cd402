"""Building the manifest of a source: finding its files, and scanning those that are new.

Start at `build`. It lists the files with `find`, which asks `data_files` which of them are data. It
tells their format with `detect`, and their splits and partitions with `labelling`. It then looks
for a manifest of them in `places`. If none will do, `update` has `parallel_scan` run `scan` (or
`small_files`) on the new ones and keep the results in a `journal`, from which the manifest is
written. `reporting` tells the user what was left out.
"""
