"""`shardstream convert`: recompresses a corpus so that reading can start anywhere in a file."""

import click

from shardstream import formats
from shardstream.cli import flags
from shardstream.cli.output import manifest_facts, print_facts
from shardstream.export.copies import check_convertible, convert
from shardstream.export.output_folder import local_folder
from shardstream.indexer.build import open_manifest
from shardstream.storage.compression import split_suffix


@click.command("convert")
@flags.source
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="DIR",
    help="The copy goes in this new or empty folder.",
)
@flags.open_options
@flags.as_json
def command(source: tuple[str, ...], output: str, open_args: flags.OpenArgs, as_json: bool) -> None:
    """Rewrite a corpus as seekable zstd.

    The format stays what it was. Random access and resuming are then fast, and `zstd -d` still
    reads the files. DIR appears, with its manifest, only when it is complete. Parquet is refused,
    as it has no need of this.

    \b
    Example:
      shardstream convert 'c4/*.json.gz' -o c4-seekable/
    """
    folder = local_folder(output)  # Check the arguments first, since indexing may take long.
    check_convertible(open_args["format"])
    named_as_file = formats.by_name(output) or split_suffix(output)[1]
    if named_as_file and not folder.exists():
        raise click.UsageError(
            f"{output} is named as a file, but convert writes a folder, and keeps the format. If "
            "that is to be the folder's name, end it with a slash."
        )
    print_facts(manifest_facts(convert(open_manifest(source, **open_args), folder)), as_json)
