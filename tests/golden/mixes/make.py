"""Writes states-1.json into the working folder. Run it with the release of state version 1."""

import json
from itertools import islice
from pathlib import Path

import numpy as np

import shardstream as ss

web, code = (ss.from_arrays(np.arange(2000) + first) for first in (2001, 4001))
known = ss.mix([web, code], [3, 1], length=200)
rows = known.map(lambda n: [int(n)]).pack(3, chunk=20).map(lambda row: row["tokens"])
streams = ss.mix([web.filter(bool), code.filter(bool)], [3, 1], length=200)
made = {}
for name, ds, steps in ("known", known, 5), ("streams", streams, 5), ("packed", rows, 1):
    loader = ss.Loader(ds.batch(4), workers=0)
    given = [n for batch in islice(loader, steps) for n in batch.ravel().tolist()]
    made[name] = {"state": loader.state_dict(), "given": given}
    assert made[name]["state"]["version"] == 1
Path("states-1.json").write_text(json.dumps(made) + "\n")
