"""The peers have a virtual environment of their own, and nothing is installed in the product's."""

import compileall
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[1]
WORK = ROOT / "benchmarks" / ".work"
REQUIREMENTS = ROOT / "benchmarks" / "requirements.txt"
PEERS = WORK / "peers"
EXTRAS = WORK / "extras"
"""Added to the product's path: the tokenizer, which is the user's code in a workload."""
TOKENIZER = WORK / "gpt2.json"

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


def pins():
    return dict(line.split("==") for line in REQUIREMENTS.read_text().split())


def peers_python():
    """The peers' interpreter, after installing whatever it lacks."""
    python, installed = PEERS / "bin" / "python", PEERS / "installed.txt"
    if installed.exists() and installed.read_text() == REQUIREMENTS.read_text():
        return python
    note("Installing the peers.")

    def pip(*arguments):
        subprocess.run([python, "-m", "pip", "--quiet", *arguments], check=True)

    subprocess.run([sys.executable, "-m", "venv", PEERS], check=True)
    pip("install", f"torch=={pins()['torch']}")
    pip("install", "-r", REQUIREMENTS)
    # litdata asks for it but needs it only for images, and it cannot load beside a CPU-only torch.
    pip("uninstall", "--yes", "torchvision")
    tokenizers = f"tokenizers=={pins()['tokenizers']}"
    pip("install", "--upgrade", "--no-deps", "--target", EXTRAS, tokenizers)
    installed.write_text(REQUIREMENTS.read_text())
    return python


@cache
def compile_product():
    """As pip did for the peers. Under PYTHONDONTWRITEBYTECODE every start would do it again."""
    compileall.compile_dir(ROOT / "shardstream", quiet=1)


def variables(scratch, peer):
    """The environment of one process, whose caches are all empty and inside `scratch`."""
    return {
        **os.environ,
        **QUIET,
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT] if peer else [ROOT, EXTRAS])),
        "SHARDSTREAM_CACHE": f"{scratch}/shardstream-cache",
        "HF_DATASETS_CACHE": f"{scratch}/datasets-cache",
        "DATA_OPTIMIZER_CACHE_FOLDER": f"{scratch}/litdata-chunks",
        "DATA_OPTIMIZER_DATA_CACHE_FOLDER": f"{scratch}/litdata-data",
    }
