"""The peak memory of `queuellm batch` on a thousand rows and on a million, in each table format.

The model is a tiny fixture, and each row has a prompt of its own. The Parquet input is one row group,
as pyarrow saves it. The exit status is 1 if the larger table takes more than `--slack-mib` more.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

import harness
from harness import ROOT


def save(rows: int, path: Path) -> None:
    table = pa.table({"id": range(rows), "text": [f"review {n}" for n in range(rows)]})
    table = table.append_column("note", pa.array(f"{n * 7919:0100}" for n in range(rows)))
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    elif path.suffix == ".csv":
        pyarrow.csv.write_csv(table, path)
    else:
        path.write_text(json.dumps(table.to_pylist()))


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--folder", type=Path, default=ROOT, help="on a disk, with 4 GB free")
    parser.add_argument("--rows", type=int, nargs=2, default=[1000, 1_000_000])
    parser.add_argument("--formats", nargs="+", default=["csv", "parquet", "json"])
    parser.add_argument("--slack-mib", type=float, default=2)
    args = parser.parse_args()
    model = ROOT / "integration/fixtures/models/thinker"
    is_met = True
    for extension in args.formats:
        peaks = []
        for rows in args.rows:
            with tempfile.TemporaryDirectory(dir=args.folder) as folder:
                source, output = (Path(folder, f"{name}.{extension}") for name in ["in", "out"])
                save(rows, source)
                command = [args.binary, "batch", "-m", model, "-i", source, "-o", output, "--json"]
                command += ["--prompt={text}", "--raw", "-n1", "--quiet", "--memory=256MiB"]
                # Otherwise spare memory goes to wider passes and to old prompts' KV.
                command += ["--max-batch=64", "--no-speculation", "--no-prefix-reuse"]
                done = subprocess.run(command, stdout=subprocess.PIPE, check=True)
            summary = json.loads(done.stdout)
            is_met &= summary["answered"] == rows
            peaks.append(summary["peak_memory_bytes"] / 2**20)
            print(f"{extension:8}{rows:>10,} rows{peaks[-1]:8.1f} MiB{summary['seconds']:8.1f} s")
        is_met &= peaks[1] <= peaks[0] + args.slack_mib
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
