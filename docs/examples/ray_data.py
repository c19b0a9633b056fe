"""Spreads a Parquet table over a Ray cluster, and gives the rows that one machine would.

    python ray_data.py reviews.parquet labelled.parquet --blocks 64 --cpus 16 -- \
        --model MODEL --prompt "Is this review positive? {text}" --choices yes,no

Every machine needs `queuellm` on its PATH, and must be able to read the input.
"""

import argparse
import datetime
import subprocess
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import ray


def answer(block: pa.Table, options: list[str]) -> pa.Table:
    """Ray runs this again elsewhere if its worker dies."""
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.parquet"), Path(folder, "out.parquet")
        pq.write_table(block, source)
        # A shard is written even if none of its rows can be answered.
        command = ["queuellm", "batch", "--quiet", "--shard=0/1", *options]
        status = subprocess.run([*command, "-i", source, "-o", output], check=False).returncode
        # Status 1 may only mean that some rows have an `error`.
        if not output.exists() or pq.read_metadata(output).num_rows < block.num_rows:
            raise RuntimeError(f"queuellm ended with status {status}")
        return pq.read_table(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input")
    parser.add_argument("output")
    parser.add_argument("--blocks", type=int, required=True, help="a few for each machine")
    parser.add_argument("--cpus", type=int, required=True, help="all of one machine's")
    parser.add_argument("options", nargs="+", help="those of `queuellm batch`, after --")
    args = parser.parse_args()
    options = args.options
    # Some chat templates show the date, which must not change at midnight.
    if not any(option.startswith("--date") for option in options):
        options.append(f"--date={datetime.datetime.now(datetime.UTC).date()}")

    ray.data.DataContext.get_current().execution_options.preserve_order = True
    rows = ray.data.read_parquet(args.input).repartition(args.blocks)
    answers = rows.map_batches(
        answer, fn_args=[options], batch_size=None, batch_format="pyarrow", num_cpus=args.cpus
    ).materialize()
    with pq.ParquetWriter(args.output, answers.schema().base_schema) as writer:
        for block in answers.iter_batches(batch_size=None, batch_format="pyarrow"):
            writer.write_table(block)


if __name__ == "__main__":
    main()
