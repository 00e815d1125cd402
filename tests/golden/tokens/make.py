"""Makes the files of this folder with their owners' writers, and notes what their readers give.

    pip install --no-deps --target PEERS megatron-core==0.16.1 mosaicml-streaming==0.13.0 \
        xxhash brotli python-snappy cramjam zstd pillow catalogue
    PYTHONPATH=PEERS python -m tests.golden.tokens.make

It also needs torch. `released/` was made apart, by shardstream's first release, in that folder:

    ss.index(["llmc.bin", "short.bin"], "bin.manifest", dtype="uint16", length=260)
"""

import json
import shutil
from decimal import Decimal
from pathlib import Path

import numpy as np

from tests.support.token_files import owners_module, plain

HERE = Path(__file__).parent
DTYPES = ["uint8", "int8", "int16", "int32", "int64", "float64", "float32", "uint16"]
DOCUMENTS = [[], [3], [2, 0, 4], [0], [], [1, 1], [9], []]
"""The lengths of each document's sequences."""


def megatron(name, dtype, multimodal=False):
    import torch

    owner = owners_module("megatron.core.datasets.indexed_dataset")
    prefix, rng = str(HERE / "megatron" / name), np.random.default_rng(len(name))
    builder = owner.IndexedDatasetBuilder(f"{prefix}.bin", getattr(np, dtype), multimodal)
    for lengths in DOCUMENTS:
        for length in lengths:
            builder.add_item(torch.tensor(rng.integers(0, 127, length)), mode=length % 3)
        builder.end_document()
    builder.finalize(f"{prefix}.idx")
    read = owner.IndexedDataset(prefix, multimodal)
    sequences = [(read[n][0] if multimodal else read[n]).tolist() for n in range(len(read))]
    bounds = read.document_indices.tolist()
    return [sum(sequences[a:b], []) for a, b in zip(bounds, bounds[1:], strict=False)]  # noqa: RUF007, RUF017


def every_encoding(n):
    """A sample, as `{encoding: value}`. Each column is named for its encoding."""
    from PIL import Image

    image = Image.new("RGB", (2 + n, 2), (n, 50, 90))
    scalars = [f"{kind}{bits}" for kind in ("uint", "int") for bits in (8, 16, 32, 64)]
    return {
        **{name: np.iinfo(name).max - n for name in scalars},
        **dict.fromkeys(("float16", "float32", "float64", "str_float"), n / 3),
        **dict.fromkeys(("pil", "jpeg", "png"), image),
        **dict.fromkeys(("list[pil]", "list[jpeg]", "list[png]"), [image] * (n % 2)),
        **dict.fromkeys(("jpeg_array", "jpegarray"), [jpeg_of(image)] * (n // 2 + 1)),
        "bytes": bytes(range(n)),
        "str": "größe " * n,
        "int": -n,
        "str_int": 10 ** (10 * n),
        "str_decimal": Decimal(n) / 8,
        "json": [None, {"a": [n, 0.5]}, "text"][n],
        "pkl": {n},
        "ndarray": np.arange(n + 1, dtype=["u1", "f2", "i8"][n]).reshape(-1, *[1] * n),
        "ndarray:int32": np.arange(n * 130 + 1, dtype="i4"),
        "ndarray:uint8": np.arange(n * 2 + 2, dtype="u1").reshape(-1, 2),
        "ndarray:int16": np.arange(n, n + 3, dtype="i2"),
        "ndarray:float32:2,3": np.arange(n, n + 6, dtype="f4").reshape(2, 3),
    }


def jpeg_of(image):
    return owners_module("streaming.base.format.mds.encodings").mds_encode("jpeg", image)


def write_mds(name, samples, **options):
    writer = owners_module("streaming.base.format.mds.writer").MDSWriter
    columns = {encoding: encoding for encoding in samples[0]}
    with writer(out=str(HERE / "mds" / name), columns=columns, **options) as out:
        for sample in samples:
            out.write(sample)


def read_mds(name):
    """What Mosaic's reader gives, but with images and pickles as the bytes that it decodes."""
    encodings = owners_module("streaming.base.format.mds.encodings")
    for kind in (encodings.PIL, encodings.JPEG, encodings.PNG, encodings.Pickle):
        kind.decode = lambda _, data: data
    reader = owners_module("streaming.base.format.mds.reader").MDSReader
    decompress = owners_module("streaming.base.compression").decompress
    folder, samples = HERE / "mds" / name, []
    for listed in json.loads((folder / "index.json").read_text())["shards"]:
        shard = reader.from_json(str(folder), None, listed)
        raw = folder / shard.raw_data.basename
        if shard.compression:
            packed = (folder / shard.zip_data.basename).read_bytes()
            raw.write_bytes(decompress(shard.compression, packed))
        samples += [plain(shard[n]) for n in range(len(shard))]
        if shard.compression:
            raw.unlink()
    return samples


def main():
    for folder in ("megatron", "mds"):
        shutil.rmtree(HERE / folder, ignore_errors=True)
        (HERE / folder).mkdir()
    expected = {f"megatron/{dtype}": megatron(dtype, dtype) for dtype in DTYPES}
    expected["megatron/multimodal"] = megatron("multimodal", "int32", multimodal=True)
    write_mds("encodings", [every_encoding(n) for n in range(3)])
    rows = [{"str_int": n, "str": "ab" * n} for n in range(12)]
    compressions = ["zstd", "gz", "bz2", "br", "snappy"]
    for compression in compressions:
        write_mds(compression, rows, compression=compression, size_limit=400)
    for part in (9, 10):  # Merged in this order, which is not that of their names.
        write_mds(f"nested/{part}", rows[part - 9 :: 2], size_limit=300)
    indexes = [str(HERE / "mds" / "nested" / str(part) / "index.json") for part in (9, 10)]
    owners_module("streaming.base.util").merge_index(indexes, str(HERE / "mds" / "nested"))
    expected |= {f"mds/{name}": read_mds(name) for name in ["encodings", "nested", *compressions]}
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in expected.items())
    (HERE / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
