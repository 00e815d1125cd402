"""Writes the folders of other tools that lie beside this file, and what their own readers give.

Run `python make.py` with datasets 5.2.0 and deltalake 1.7.0. `corpus/shardstream.manifest` and
`released.json` are not made here: shardstream's first release wrote them.
"""

import json
import os
from pathlib import Path

import datasets
import pyarrow as pa
from deltalake import DeltaTable, write_deltalake

os.chdir(Path(__file__).parent)


def part(first):
    return datasets.Dataset(pa.table({"id": range(first, first + 4)}), fingerprint=str(first))


saved = datasets.DatasetDict(train=part(0), held_out=part(4))
saved.save_to_disk("saved", num_shards={"train": 2, "held_out": 1})
expected = {"saved": {name: list(ds) for name, ds in datasets.load_from_disk("saved").items()}}

for number, name in enumerate(["train", "test_matched", "unsupervised"]):
    part(4 * number).to_parquet(f"hub/data/{name}-00000-of-00001.parquet")
expected["hub"] = {
    name: list(ds) for name, ds in datasets.load_dataset("hub", streaming=True).items()
}

rows = pa.table({"id": range(4), "code": ["007", "007", "12", "12"]})
write_deltalake("delta", rows, partition_by=["code"])
DeltaTable("delta").delete("id = 0")
DeltaTable("delta").create_checkpoint()
DeltaTable("delta").update({"id": "9"}, predicate="id = 3")
expected["delta"] = DeltaTable("delta").to_pyarrow_table().sort_by("id").to_pylist()
Path("expected.json").write_text(json.dumps(expected) + "\n")
