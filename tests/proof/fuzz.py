"""`python -m tests.proof.fuzz native|tcpstore|pmi [libFuzzer's options]`: coverage-guided fuzzing of a parser."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import atheris

with atheris.instrument_imports(include=["rdzv", "rendezvous"]):
    from tests.proof import parsers

if __name__ == "__main__":
    name = sys.argv.pop(1)
    with TemporaryDirectory() as corpus:
        for index, sample in enumerate(parsers.SAMPLES[name]):
            Path(corpus, str(index)).write_bytes(sample)
        atheris.Setup([*sys.argv, corpus], lambda data: getattr(parsers, name)(data) and None)
        atheris.Fuzz()
