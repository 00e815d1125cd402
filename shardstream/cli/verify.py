"""`shardstream verify`: the exit status is 0 only if every byte is as it was indexed."""

import click

from shardstream.cli import options
from shardstream.cli.output import facts_of, print_facts, print_json, print_table
from shardstream.errors import StaleManifestError
from shardstream.indexer.verifying import verify


@click.command("verify")
@options.source
@options.reading
@options.as_json
def command(source: tuple[str, ...], how: options.How, as_json: bool) -> None:
    """Check every byte against the manifest.

    Lists the files that were changed, removed or added since SOURCE was indexed, and then exits
    with status 1. Nothing is indexed again.

    \b
    Example:
      shardstream verify corpus/
    """
    manifest, differences, unnoticed = verify(source, **how)
    facts = facts_of(manifest)
    if as_json:
        print_json(facts | {"differences": [difference._asdict() for difference in differences]})
    elif differences:
        print_table(differences)
    else:
        print_facts(facts | {"differences": "none"}, as_json)
    if differences:
        raise StaleManifestError(
            f"The files differ from {manifest.path}. Put them back as they were, or accept them "
            f"with `shardstream index{' --rescan' * unnoticed}`."
        )
