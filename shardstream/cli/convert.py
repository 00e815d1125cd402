"""`shardstream convert`: the same plain bytes, in files that can be entered anywhere."""

import click

from shardstream import formats
from shardstream.cli import options
from shardstream.cli.output import facts_of, print_facts
from shardstream.indexer.copying import check_convertible, convert
from shardstream.indexer.indexing import open_manifest
from shardstream.indexer.placing import local_folder
from shardstream.storage.compression import split_suffix


@click.command("convert")
@options.source
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="DIR",
    help="The copy goes in this new or empty folder.",
)
@options.reading
@options.as_json
def command(source: tuple[str, ...], output: str, how: options.How, as_json: bool) -> None:
    """Rewrite a corpus as seekable zstd.

    The format stays what it was. Random access and resuming are then fast, and `zstd -d` still
    reads the files. DIR appears, with its manifest, only when it is complete. Parquet is refused,
    as it has no need of this.

    \b
    Example:
      shardstream convert 'c4/*.json.gz' -o c4-seekable/
    """
    folder = local_folder(output)  # All that can be refused before the scan is.
    check_convertible(how["format"])
    named_as_file = formats.by_name(output) or split_suffix(output)[1]
    if named_as_file and not folder.exists():
        raise click.UsageError(
            f"{output} is named as a file, but convert writes a folder, and keeps the format. If "
            "that is to be the folder's name, end it with a slash."
        )
    print_facts(facts_of(convert(open_manifest(source, **how), folder)), as_json)
