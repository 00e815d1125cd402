"""Runs fuzz drivers. A driver is a module here whose `trial(rng)` raises if it finds a fault.

A trial depends on its seed alone, so `--seed N --seconds 0` runs one again.
"""

import argparse
import os
import random
import time
from importlib import import_module
from pathlib import Path
from tempfile import gettempdir

DRIVERS = sorted(path.stem for path in Path(__file__).parent.glob("[!_]*.py"))


def run(name: str, seed: int, seconds: float) -> None:
    """Runs one driver's trials with consecutive seeds, at least once and until the time is up."""
    trial = import_module(f"{__package__}.{name}").trial
    # A sanitizer ends the process on the spot, so the seed must already be on disk.
    note = Path(gettempdir(), f"shardstream-fuzz-{name}-{os.getpid()}.seed")
    print(f"{name}: from seed {seed}; a failing seed is left in {note}", flush=True)
    trials, deadline = 0, time.monotonic() + seconds
    with note.open("xb", buffering=0) as file:
        while not trials or time.monotonic() < deadline:
            os.pwrite(file.fileno(), b"%d\n" % (seed + trials), 0)
            trial(random.Random(seed + trials))
            trials += 1
    note.unlink()
    print(f"{name}: {trials:,} trials passed", flush=True)


parser = argparse.ArgumentParser(prog="tools/fuzz", description=__doc__)
parser.add_argument("drivers", nargs="*", metavar="DRIVER", help=f"of {', '.join(DRIVERS)}")
parser.add_argument("--seconds", type=float, default=60, help="for each driver")
parser.add_argument("--seed", type=int, default=random.randrange(10**12))
options = parser.parse_args()
if unknown := set(options.drivers) - set(DRIVERS):
    parser.error(f"no driver {min(unknown)!r}; the drivers are {', '.join(DRIVERS)}")
for driver in options.drivers or DRIVERS:
    run(driver, options.seed, options.seconds)
