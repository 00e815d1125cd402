"""`shardstream info`: prints what the manifest knows about a corpus, without decoding records."""

from typing import Any

import click

from shardstream.blocks.spec import Field, Lengths, dotted, fields_of
from shardstream.cli import flags
from shardstream.cli.findings import findings_of, print_findings
from shardstream.cli.output import manifest_facts, print_facts, print_json, print_table
from shardstream.indexer.build import open_manifest
from shardstream.loader import Loader

_BAR_WIDTH = 40


@click.command("info")
@flags.source
@click.option("--batch-size", type=click.IntRange(1), metavar="B", help="For each rank.")
@click.option("--world-size", type=click.IntRange(1), metavar="W", help="The number of ranks.")
@click.option("--drop-last", is_flag=True, help="Count whole batches only.")
@flags.open_options
@flags.as_json
def command(
    source: tuple[str, ...],
    batch_size: int | None,
    world_size: int | None,
    drop_last: bool,
    open_args: flags.OpenArgs,
    as_json: bool,
) -> None:
    """Show counts, fields, lengths and steps per epoch.

    The steps are len(ss.Loader(ds.batch(B))) on each of W ranks. For a part of a split, the files,
    bytes, fields and lengths are those of its whole corpus.

    \b
    Example:
      shardstream info corpus/ --batch-size 64 --world-size 8
    """
    manifest = open_manifest(source, **open_args)
    ds, facts = flags.dataset_of(manifest), manifest_facts(manifest)
    if batch_size or world_size or drop_last:
        size, world = batch_size or 1, world_size or 1
        loader = Loader(ds.batch(size, drop_last=drop_last), workers=0, rank=0, world_size=world)
        facts |= {"batch_size": size, "world_size": world, "steps_per_epoch": len(loader)}
    fields = [(dotted(path) if path else "(element)", field) for path, field in fields_of(ds.spec)]
    findings = findings_of(manifest)
    if as_json:
        described = {name: _field_facts(field) for name, field in fields}
        print_json(facts | findings | {"fields": described})
        return
    print_facts(facts, as_json)
    print_findings(findings)
    click.echo()
    print_table([("field", "type"), *((name, repr(field)) for name, field in fields)])
    for name, field in fields:
        if field.lengths and field.lengths.shortest < field.lengths.longest:
            _print_lengths(name + " in the whole corpus" * bool(manifest.selection), field.lengths)


def _field_facts(field: Field) -> dict[str, Any]:
    """A field's dtype, shape and lengths, for the JSON output."""
    dtype = field.dtype.__name__ if isinstance(field.dtype, type) else str(field.dtype)
    facts: dict[str, Any] = {"dtype": dtype, "shape": field.shape, "nullable": field.nullable}
    if field.lengths:
        bins = [{"from": low, "to": high, "count": n} for low, high, n in _bins(field.lengths)]
        facts["lengths"] = vars(field.lengths) | {"histogram": bins}
    return facts


def _bins(lengths: Lengths) -> list[tuple[int, int, int]]:
    """The shortest length, longest length and count of each bin of the histogram."""
    return [
        (max(2**bits // 2, lengths.shortest), min(2**bits - 1, lengths.longest), count)
        for bits, count in enumerate(lengths.histogram)
        if lengths.shortest.bit_length() <= bits <= lengths.longest.bit_length()
    ]


def _print_lengths(name: str, lengths: Lengths) -> None:
    """Prints a summary of a field's lengths, and their histogram as bars."""
    mean, most = lengths.total / sum(lengths.histogram), max(lengths.histogram)
    spread = f"{lengths.shortest:,} to {lengths.longest:,}, mean {mean:,.1f}"
    click.echo()
    print_table([[f"lengths of {name}: {spread}, total {lengths.total:,}"]], "l")
    rows = (
        (f"{low:,}", "-", f"{high:,}", f"{count:,}", "#" * -(-count * _BAR_WIDTH // most))
        for low, high, count in _bins(lengths)
    )
    print_table(rows, "rlrrl")
