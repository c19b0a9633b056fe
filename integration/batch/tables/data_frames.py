"""Checks `queuellm batch` against pandas, polars and pyarrow, which write its inputs and read its outputs.

Usage: data_frames.py BINARY MODEL FOLDER
"""

import datetime as dt
import json
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

BINARY, MODEL, FOLDER = sys.argv[1], sys.argv[2], Path(sys.argv[3])
ADDED = ["answer", "reasoning", "finish_reason", "prompt_tokens", "completion_tokens", "error"]
TEXTS = ["Good, très bon 🦀", 'He said "no"\nand left', "fine"]


def batch(source: str, output: str, *options: str, status: int = 0) -> str:
    command = [BINARY, "batch", "-m", MODEL, "-i", source, "-o", output, "--threads=1", "-n3"]
    command += ["--backend=cpu", "--state-dir=state", "--temperature=1", "--prompt={text}"]
    done = subprocess.run([*command, *options], cwd=FOLDER, capture_output=True, check=False)
    said = done.stderr.decode()
    assert done.returncode == status and "panicked" not in said, f"{source}: {said}"
    return said


def every_writer_gives_the_same_answers() -> None:
    frame = pd.DataFrame({"id": [1, 2, 3], "text": TEXTS, "stars": [4.5, None, -3.0]})
    frame["zip"], frame["ok"] = ["01234", "99999", "10001"], [True, False, True]
    frame.to_csv(FOLDER / "pandas.csv", index=False)
    frame.to_csv(FOLDER / "pandas.tsv", index=False, sep="\t")
    frame.to_json(FOLDER / "pandas.json", orient="records", indent=2)
    frame.to_json(FOLDER / "pandas.jsonl", orient="records", lines=True)
    frame.to_parquet(FOLDER / "pandas.parquet")
    frame.to_parquet(FOLDER / "gzip.parquet", compression="gzip", data_page_version="2.0")
    frame.to_parquet(FOLDER / "lz4.parquet", compression="lz4", row_group_size=2)
    pl.DataFrame(frame.to_dict("list")).write_parquet(FOLDER / "polars.parquet")
    outputs = []
    for source in sorted(path.name for path in FOLDER.iterdir()):
        batch(source, f"{source}.out.parquet")
        outputs.append(pd.read_parquet(FOLDER / f"{source}.out.parquet"))
        pd.testing.assert_frame_equal(outputs[-1][list(frame)], frame, obj=source)
        pd.testing.assert_frame_equal(outputs[-1], outputs[0], obj=source)
    assert len(outputs) == 8 and list(outputs[0]) == [*frame, *ADDED]
    assert outputs[0]["answer"].nunique() == 3 and outputs[0]["prompt_tokens"].dtype == "int64"
    assert pl.read_parquet(FOLDER / "polars.parquet.out.parquet")["text"].to_list() == TEXTS

    for name, read in {
        "out.csv": lambda path: pd.read_csv(path, dtype={"zip": str}),
        "out.tsv": lambda path: pd.read_csv(path, dtype={"zip": str}, sep="\t"),
        "out.json": lambda path: pd.read_json(path, dtype={"zip": str}),
    }.items():
        batch("polars.parquet", name)
        kept = [*frame, "finish_reason", "prompt_tokens"]
        pd.testing.assert_frame_equal(read(FOLDER / name)[kept], outputs[0][kept], obj=name)


def parquet_keeps_every_type() -> None:
    moment = dt.datetime(2026, 1, 31, 12, 30, 5, 250_000, tzinfo=dt.UTC)
    values = {
        "u64": (2**64 - 1, pa.uint64(), 2**64 - 1),
        "f32": (0.1, pa.float32(), 0.1),
        "price": (Decimal("-0.05"), pa.decimal128(20, 2), -0.05),
        "day": (moment.date(), pa.date32(), "2026-01-31"),
        "clock": (moment.time(), pa.time64("ns"), "12:30:05.25"),
        "local": (moment.replace(tzinfo=None), pa.timestamp("ns"), "2026-01-31 12:30:05.25"),
        "utc": (moment, pa.timestamp("us", "UTC"), "2026-01-31 12:30:05.25+00:00"),
        "raw": (b"\xff\x00", pa.binary(), "ff00"),
        "nothing": (None, pa.null(), None),
        "lists": ([[1, None], [], None], pa.list_(pa.list_(pa.int8())), [[1, None], [], None]),
        "pairs": ([("k", 1.5)], pa.map_(pa.string(), pa.float64()), {"k": 1.5}),
        "turns": ([{"a": "b"}], pa.list_(pa.struct({"a": pa.string()})), [{"a": "b"}]),
    }
    rows = 900
    columns = {
        name: pa.array([value, None, value] * (rows // 3), kind)
        for name, (value, kind, _) in values.items()
    }
    # Enough for several pages, some of which a shard skips.
    columns["long"] = pa.array([[f"{n:0200}"] * (n % 3) for n in range(rows)])
    table = pa.table({"text": TEXTS * (rows // 3), **columns})
    pq.write_table(table, FOLDER / "types.parquet", row_group_size=250, data_page_size=512)
    batch("types.parquet", "types.out.parquet", "--shard=1/2")
    written = pq.read_table(FOLDER / "types.out.parquet")
    assert written.select(table.column_names).equals(pq.read_table(FOLDER / "types.parquet")[450:])
    batch("types.parquet", "types.out.json", "--limit=2")
    first, second = json.loads((FOLDER / "types.out.json").read_text())
    for name, (_, _, expected) in values.items():
        assert (first[name], second[name]) == (expected, None), (name, first[name])

    index = pd.Index(["x", "y", "z"], name="key")
    frame = pd.DataFrame({"text": TEXTS, "n": pd.array([1, None, 3], "Int64")}, index=index)
    frame.to_parquet(FOLDER / "index.parquet")
    batch("index.parquet", "index.out.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(FOLDER / "index.out.parquet")[list(frame)], frame)


def what_cannot_be_read_is_refused() -> None:
    table = pa.table({"text": [f"{n:020000}" for n in range(600)]})
    pq.write_table(table, FOLDER / "page.parquet", use_dictionary=False, data_page_size=1 << 30)
    assert "needs a --memory of" in batch("page.parquet", "no.csv", "--memory=64MiB", status=2)
    pq.write_table(table[:1], FOLDER / "brotli.parquet", compression="brotli")
    assert "save it with snappy" in batch("brotli.parquet", "no.csv", status=2)
    whole = (FOLDER / "types.parquet").read_bytes()
    (FOLDER / "damaged.parquet").write_bytes(whole[:10] + b"\xff" * 200 + whole[210:])
    assert "cannot read" in batch("damaged.parquet", "no.csv", status=2)


every_writer_gives_the_same_answers()
parquet_keeps_every_type()
what_cannot_be_read_is_refused()
