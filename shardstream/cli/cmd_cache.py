"""`shardstream cache`: shows or clears the cache. Everything in it can be made again."""

import click

from shardstream.cli import flags
from shardstream.cli.output import print_facts
from shardstream.storage.cache import Cache


@click.command("cache")
@click.option("--clear", is_flag=True, help="Empty it first.")
@flags.as_json
def command(clear: bool, as_json: bool) -> None:
    """Show where the cache is and what it holds.

    It keeps decompressed and downloaded shards, and the manifests that ss.open makes.
    SHARDSTREAM_CACHE sets its folder, and SHARDSTREAM_CACHE_SIZE (such as 50GB) its limit.
    Running jobs go on when it is cleared.

    \b
    Example:
      shardstream cache --clear
    """
    cache = Cache.configured()
    if clear:
        cache.clear()
    facts = {"folder": cache.folder, "limit_bytes": cache.limit, **cache.contents()._asdict()}
    print_facts(facts, as_json)
