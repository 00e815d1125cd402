"""Writes the files of this folder. Run it here, with `datasets` 5.2.0, pandas and shardstream's
first release installed.
"""

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

import shardstream as ss

features = datasets.Features(
    grid=datasets.Array2D((2, 3), "int16"),
    frames=datasets.Array3D((None, 1, 2), "float32"),
    label=datasets.ClassLabel(names=["no", "yes"]),
    chat=[{"role": datasets.Value("string")}],
)
rows = [
    {
        "grid": [[n, 1, 2], [3, 4, 5]],
        "frames": [[[0.5, n]]] * (n + 1),
        "label": n % 2,
        "chat": [{"role": "user"}] * n,
    }
    for n in range(3)
]
made = datasets.Dataset(pa.Table.from_pylist(rows, features.arrow_schema), fingerprint="0")
made.save_to_disk("saved")
made.to_parquet("datasets.parquet")

pd.DataFrame({"x": [5, 6, 7]}, pd.RangeIndex(10, 16, 2, name="id")).to_feather("named.feather")
pd.DataFrame({"x": [5, 6, 7]}, pd.RangeIndex(10, 16, 2, name="id")).to_parquet("named.parquet")
pd.DataFrame({"x": range(9)}).iloc[6:].to_parquet("unnamed.parquet")

tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(8).reshape(2, 2, 2))
pq.write_table(pa.table({"id": [0, 1], "x": tensors}), "released-0.parquet")
pq.write_table(pa.table({"extra": pa.array([], pa.int8())}), "released-1.parquet")
ss.index(["released-0.parquet", "released-1.parquet"], "released.manifest")
