"""Where things are kept, and the virtual environments. Nothing is installed in the product's."""

import fcntl
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from zlib import crc32

ROOT = Path(__file__).resolve().parents[1]
WORK = (ROOT / "benchmarks" / ".work").resolve()
"""It may be a link, so that several checkouts share the peers and the corpora."""
REQUIREMENTS = ROOT / "benchmarks" / "requirements"
PEERS, VISION = "peers", "vision"
"""The environments. torchvision has its own, since it cannot load beside a CPU-only torch."""
EXTRAS = WORK / "extras"
"""Added to the product's path: the tokenizer, which is the user's code in a workload."""
TOKENIZER = WORK / "gpt2.json"
CHECKOUT_VARIABLE = "BENCHMARKS_CHECKOUT"

QUIET = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "TF_CPP_MIN_LOG_LEVEL": "2",
}


def note(message):
    print(message, file=sys.stderr, flush=True)


@contextmanager
def locked(path):
    """Keeps other runs that share `WORK` from making `path` at the same time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{path}.lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def checkout():
    """The folder whose `shardstream` is measured."""
    return Path(os.environ.get(CHECKOUT_VARIABLE, ROOT))


def use_checkout(folder):
    """Has the processes that measure import shardstream from another checkout."""
    if not any(Path(folder).glob("shardstream/_core/*.so")):
        raise SystemExit(f"{folder} is not a built checkout. Run tools/build in it.")
    os.environ[CHECKOUT_VARIABLE] = str(Path(folder).resolve())


def checkout_name():
    """A folder's name that no other checkout has."""
    return f"{checkout().name}-{crc32(bytes(checkout())):08x}"


def checkout_version():
    """Changes when the checkout's code does."""
    package = checkout() / "shardstream"
    paths = sorted([*package.rglob("*.py"), *package.rglob("*.so")])
    return f"{crc32(b''.join(path.read_bytes() for path in paths)):08x}"


def pins(environment):
    listed = (REQUIREMENTS / f"{environment}.txt").read_text()
    return dict(line.split("==") for line in listed.split())


def python_of(environment):
    """An environment's interpreter, after installing whatever it lacks. None is the product's."""
    if environment is None:
        return sys.executable
    folder, requirements = WORK / environment, REQUIREMENTS / f"{environment}.txt"
    python, installed = folder / "bin" / "python", folder / "installed.txt"
    if installed.exists() and installed.read_text() == requirements.read_text():
        return python
    note(f"Installing {requirements.name}.")

    def pip(*arguments):
        subprocess.run([python, "-m", "pip", "--quiet", *arguments], check=True)

    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    pip("install", "--no-compile", "-r", requirements)
    if environment == PEERS:
        pip("uninstall", "--yes", "torchvision")  # litdata asks for it, but only for images.
        tokenizers = f"tokenizers=={pins(PEERS)['tokenizers']}"
        pip("install", "--upgrade", "--no-deps", "--target", EXTRAS, tokenizers)
    installed.write_text(requirements.read_text())
    return python


def variables(scratch):
    """The environment of one process, whose caches are all empty and inside `scratch`.

    The checkout's package is linked there: its whole folder would bring its own benchmarks too.
    """
    packages = Path(scratch, "packages")
    packages.mkdir()
    (packages / "shardstream").symlink_to(checkout() / "shardstream")
    return {
        **os.environ,
        **QUIET,
        "PYTHONPATH": os.pathsep.join(map(str, [packages, ROOT, EXTRAS])),
        "PYTHONDONTWRITEBYTECODE": "",  # Or every start would compile its imports again.
        "SHARDSTREAM_CACHE": f"{scratch}/shardstream-cache",
        "HF_DATASETS_CACHE": f"{scratch}/datasets-cache",
        "DATA_OPTIMIZER_CACHE_FOLDER": f"{scratch}/litdata-chunks",
        "DATA_OPTIMIZER_DATA_CACHE_FOLDER": f"{scratch}/litdata-data",
    }
