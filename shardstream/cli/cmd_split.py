"""`shardstream split`: runs `ds.split`, and saves a manifest for each part."""

import os
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path

import click

from shardstream.cli import flags, parts
from shardstream.cli.output import print_json, print_table
from shardstream.dataset import Dataset
from shardstream.export.output_folder import check_apart, local_folder
from shardstream.indexer.build import open_manifest
from shardstream.storage.filesystem import is_url

# A part's name becomes a file name. It must not clash with a folder's own shardstream.manifest, or
# with the manifest of another part.
_NAME = re.compile(r"(?!shardstream$|.*\.manifest$)\w[\w.-]{0,49}", re.IGNORECASE)


@click.command("split")
@click.argument("arguments", nargs=-1, required=True, metavar="SOURCE... NAME=SIZE...")
@click.option("-o", "--output", required=True, metavar="DIR", help="The parts go in this folder.")
@click.option("--seed", type=int, default=0, metavar="S", help="By default 0.")
@click.option(
    "--by",
    multiple=True,
    metavar="FIELD",
    help="Hash this field, so that nothing changes sides when the corpus grows.",
)
@click.option(
    "--group", multiple=True, metavar="FIELD", help="Keep equal values together, in nearest sizes."
)
@click.option(
    "--stratify", multiple=True, metavar="FIELD", help="Hold the fractions within each value."
)
@click.option("--no-shuffle", is_flag=True, help="Cut consecutive ranges.")
@click.option("--export", is_flag=True, help="Also write the records, unchanged, into DIR/NAME/.")
@flags.open_options
@flags.workers
@flags.scheduler
@flags.as_json
def command(
    arguments: tuple[str, ...],
    output: str,
    seed: int,
    by: tuple[str, ...],
    group: tuple[str, ...],
    stratify: tuple[str, ...],
    no_shuffle: bool,
    export: bool,
    open_args: flags.OpenArgs,
    workers: int | str,
    scheduler: str | None,
    as_json: bool,
) -> None:
    """Write DIR/NAME.manifest for each part of a split.

    The parts have the members that ds.split gives. A SIZE is a fraction (0.1 or 10%), a count, or
    "rest". Repeat --by, --group or --stratify for a key of several fields.

    \b
    Example:
      shardstream split corpus/ train=0.9 test=0.1 -o splits/
      shardstream split corpus/ train=rest val=1000 test=1000 --group user -o splits/
    """
    source, sizes = _parse_arguments(arguments)
    folder = local_folder(output)
    manifest = open_manifest(source, **open_args)
    for name in sizes if export else ():  # Check first: a split by key reads the whole corpus.
        check_apart(folder / name, (), manifest)
    parts.check_overwrites(manifest, folder, sizes)
    with flags.executor_at(scheduler) as executor:
        datasets = flags.dataset_of(manifest).split(
            sizes,
            seed=seed,
            by=_split_key(by),
            group=_split_key(group),
            stratify=_split_key(stratify),
            shuffle=not no_shuffle,
            workers=workers,
            executor=executor,
        )
    parts.save(manifest, datasets, folder, export)
    _report(datasets, folder, export, as_json)


def _report(datasets: Mapping[str, Dataset], folder: Path, export: bool, as_json: bool) -> None:
    """Prints each part's number of records, its share, and where it was saved."""
    total, facts, rows = sum(map(len, datasets.values())), {}, []
    for name, ds in datasets.items():
        paths = {"manifest": str(parts.path_of(folder, name))}
        if export:
            paths["export"] = str(folder / name)
        facts[name] = {"records": len(ds), **paths}
        rows.append((name, f"{len(ds):,}", f"{len(ds) / total:.1%}", *paths.values()))
    if as_json:
        print_json({"records": total, "parts": facts})
    else:
        print_table(rows, "lrrll")


def _parse_arguments(arguments: Sequence[str]) -> tuple[list[str], dict[str, float | None]]:
    """Separates the sources from the NAME=SIZE arguments, and checks the names and sizes."""
    source, sizes = [arguments[0]], dict[str, float | None]()
    for argument in arguments[1:]:
        name, equals, size = argument.partition("=")
        if not equals or is_url(argument) or os.path.exists(argument):  # As in year=2024/.
            source.append(argument)
        elif not _NAME.fullmatch(name):
            raise click.UsageError(
                f"{name!r} cannot name a part. Use up to 50 letters, digits, '_', '-' and '.', as "
                "in train=0.9, and not 'shardstream'."
            )
        elif name.casefold() in map(str.casefold, sizes):
            raise click.UsageError(f"Two parts are named {name!r}.")
        else:
            sizes[name] = _parse_size(size)
    if len(sizes) < 2:
        raise click.UsageError("Give a SOURCE, then two or more parts, as in train=0.9 test=0.1.")
    return source, sizes


def _parse_size(text: str) -> float | None:
    """A size as `ds.split` takes it: a fraction, a count, or None for "rest"."""
    try:
        if text.lower() == "rest":
            return None
        if text.endswith("%"):
            return float(Fraction(text[:-1]) / 100)
        return int(text) if text.replace("_", "").isdecimal() else float(text)
    except (ValueError, ArithmeticError):
        raise click.UsageError(f"{text!r} is not a size such as 0.1, 10%, 500 or rest.") from None


def _split_key(fields: Sequence[str]) -> str | list[str] | None:
    """A repeated flag's fields as `ds.split` takes them: None, one name, or a list."""
    return fields[0] if len(fields) == 1 else list(fields) or None
