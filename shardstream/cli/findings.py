"""What `index` and `info` say about a folder: its splits, and what was passed over and why."""

from collections import Counter, defaultdict
from typing import Any

import click
import numpy as np

from shardstream.cli.output import print_table
from shardstream.indexer.search import name_some
from shardstream.manifest.manifest import StoredManifest


def findings_of(manifest: StoredManifest) -> dict[str, Any]:
    """The source's `splits` and what was `passed_over`, each only if there are any.

    A split that was not chosen has not been scanned, so its `records` are None.
    """
    files: Counter[str] = Counter()
    records: Counter[str] = Counter()
    if any(manifest.split_names) and not manifest.selection:
        counts = np.diff(manifest.file_starts).tolist()
        for name, count in zip(manifest.labels.splits, counts, strict=True):
            if name:
                files[name] += 1
                records[name] += count
    sizes = sorted((manifest.split_sizes or files).items())
    splits = {name: {"files": size, "records": records.get(name)} for name, size in sizes}
    passed_over = [
        {"path": path, "reason": reason} for path, reason in sorted(manifest.passed_over.items())
    ]
    return {key: its for key, its in (("splits", splits), ("passed_over", passed_over)) if its}


def print_findings(findings: dict[str, Any]) -> None:
    """Prints the splits as a table, and the first few files that each reason applies to."""
    if splits := findings.get("splits"):
        rows = [
            (name, f"{its['files']:,}", "-" if its["records"] is None else f"{its['records']:,}")
            for name, its in splits.items()
        ]
        click.echo()
        print_table([("split", "files", "records"), *rows], "lrr")
    by_reason = defaultdict(list)
    for file in findings.get("passed_over", ()):
        by_reason[file["reason"]].append(file["path"])
    if by_reason:
        click.echo()
        reasons = ((name_some(paths), reason) for reason, paths in by_reason.items())
        print_table([("passed over", "because it is"), *reasons])
