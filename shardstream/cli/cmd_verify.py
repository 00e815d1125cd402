"""`shardstream verify`: checks that every byte of a corpus is as it was when it was indexed."""

import click

from shardstream.cli import flags
from shardstream.cli.output import manifest_facts, print_facts, print_json, print_table
from shardstream.errors import StaleManifestError
from shardstream.indexer.verify import verify


@click.command("verify")
@flags.source
@flags.open_options
@flags.as_json
def command(source: tuple[str, ...], open_args: flags.OpenArgs, as_json: bool) -> None:
    """Check every byte against the manifest.

    Lists the files that were changed, removed or added since SOURCE was indexed, and then exits
    with status 1. Nothing is indexed again.

    \b
    Example:
      shardstream verify corpus/
    """
    manifest, differences, unnoticed = verify(source, **open_args)
    facts = manifest_facts(manifest)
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
