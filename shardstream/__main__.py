"""Lets `python -m shardstream` run the command."""

from shardstream.cli import main

raise SystemExit(main())
