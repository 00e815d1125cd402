"""`shardstream index`: `ss.index`, and what it found."""

import click

from shardstream.cli import options
from shardstream.cli.output import facts_of, print_facts
from shardstream.indexer.indexing import index


@click.command("index")
@options.source
@click.option("-o", "--output", metavar="FILE", help="Where the manifest goes.")
@click.option("--rescan", is_flag=True, help="Also scan the files that kept their size and time.")
@options.reading
@options.workers
@options.scheduler
@options.as_json
def command(
    source: tuple[str, ...],
    output: str | None,
    rescan: bool,
    how: options.How,
    workers: int | str,
    scheduler: str | None,
    as_json: bool,
) -> None:
    """Build or update a manifest.

    Only new and changed files are scanned. Without -o the manifest goes where ss.open(SOURCE)
    looks: shardstream.manifest in a writable folder, and else the cache.

    \b
    Example:
      shardstream index corpus/
      shardstream index 'tokens/*.bin' -O dtype=uint16 -O length=1024 -o tokens.manifest
    """
    with options.executor_at(scheduler) as executor:
        manifest = index(source, output, workers=workers, executor=executor, rescan=rescan, **how)
    _ = manifest.spec  # What the survey has to warn of is told now, and not first in training.
    print_facts(facts_of(manifest), as_json)
