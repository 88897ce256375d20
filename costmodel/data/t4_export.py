"""A dataset as T4 files, one for each task, dtype, device and cache mode."""

import hashlib
import json
from pathlib import Path

import pyarrow as pa

from collectors.device import slug
from collectors.files import write_text
from collectors.progress import Progress, silent
from costmodel.data.logs.formats.t4 import to_document
from costmodel.data.merging import task_batches
from costmodel.data.reading import Dataset, scan, shards_of

FILE_KEY = ["task", "dtype", "device", "cache"]


def export_t4(dataset: Dataset, out: Path, progress: Progress = silent) -> int:
    """Returns how many files it wrote. Flagged rows are left out, since T4 could only show them as sound."""
    batches, files = list(task_batches(shards_of(dataset))), 0
    for done, tasks in enumerate(batches, 1):
        records = pa.concat_tables(scan(dataset, tasks=tasks)).to_pandas()
        for key, rows in records[records["flags"].isna()].groupby(FILE_KEY):
            digest = hashlib.sha256(repr(key).encode()).hexdigest()[:8]  # slugs alone could collide
            write_text(out / f"{slug(key[0])[:80]}-{slug(key[2])[:60]}-{digest}.t4.json", json.dumps(to_document(rows)))
            files += 1
        progress("Exporting", done, len(batches))
    return files
