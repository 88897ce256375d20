"""`costmodel passes`"""

import zlib

from costmodel.cli.display import progress_bars, show_table
from costmodel.cli.options import Options
from costmodel.cli.selection import user_module
from costmodel.graphs.pass_sequences import measure_sequences, sampled_sequences, store_sequences


def run(options: Options) -> None:
    count = options.whole("sequences", 2)
    seed = options.whole("seed")
    out = options.output()
    for path in map(options.resolve, options.items("module")):
        sequences = sampled_sequences(count, [seed, zlib.crc32(path.stem.encode())])
        with progress_bars() as progress:
            records = measure_sequences(path.stem, *user_module(path), sequences, progress)
        table = records[["latency_us", "compile_s"]].assign(passes=records["passes"].map(" ".join))
        show_table(table.sort_values("latency_us"), f"{path.stem} on {records['device'][0]}")
        print(f"Wrote {store_sequences(records, out)}")
