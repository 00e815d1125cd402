"""`wc -l`, which counts line ends and keeps nothing."""

import subprocess


def index(corpus, epochs):
    *_, total, _ = subprocess.check_output(["wc", "-l", *corpus.paths]).split()
    yield int(total)
