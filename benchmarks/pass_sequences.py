"""Collects the selector's records, on networks that benchmarks/networks.py does not test."""

import argparse
import zlib
from pathlib import Path

import architectures

from costmodel.cli.display import progress_bars
from costmodel.graphs.pass_sequences import measure_sequences, sampled_sequences, store_sequences


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=14)
    parser.add_argument("--out", type=Path, default=Path("runs/passes"))
    options = parser.parse_args()
    with progress_bars() as progress:
        for name in architectures.TRAINING:
            sequences = sampled_sequences(options.sequences, [0, zlib.crc32(name.encode())])
            store_sequences(measure_sequences(name, *architectures.build(name), sequences, progress), options.out)


if __name__ == "__main__":
    main()
