"""`shardstream index`: runs `ss.index`, and prints what it found."""

import click

from shardstream.cli import flags
from shardstream.cli.findings import findings_of, print_findings
from shardstream.cli.output import manifest_facts, print_facts, print_json
from shardstream.indexer.build import index


@click.command("index")
@flags.source
@click.option("-o", "--output", metavar="FILE", help="Where the manifest goes.")
@click.option("--rescan", is_flag=True, help="Also scan the files that kept their size and time.")
@flags.open_options
@flags.workers
@flags.scheduler
@flags.as_json
def command(
    source: tuple[str, ...],
    output: str | None,
    rescan: bool,
    open_args: flags.OpenArgs,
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
    with flags.executor_at(scheduler) as executor:
        manifest = index(
            source, output, workers=workers, executor=executor, rescan=rescan, **open_args
        )
    _ = manifest.spec  # Making the spec gives its warnings now, and not first in training.
    facts, findings = manifest_facts(manifest), findings_of(manifest)
    if as_json:
        print_json(facts | findings)
    else:
        print_facts(facts, as_json)
        print_findings(findings)
