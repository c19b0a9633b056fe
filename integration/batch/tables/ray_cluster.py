"""Runs docs/examples/ray_data.py on a local Ray cluster of two workers, one of which is killed.

Usage: ray_cluster.py BINARY MODEL FOLDER
"""

import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

binary, model, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
example = Path("docs/examples/ray_data.py").resolve()
options = ["--model", model, "--prompt=Is it good? {text}", "-n6", "--temperature=1", "--samples=2"]
options += ["--threads=1", "--backend=cpu", "--date=2026-01-31", f"--state-dir={folder}/state"]

# In place of the binary: the second call kills the Ray worker that made it.
(folder / "queuellm").write_text(f"""#!/bin/sh
echo >> "{folder}/calls"
if ! mkdir "{folder}/first" 2>/dev/null && mkdir "{folder}/killed" 2>/dev/null; then
  kill -9 $PPID
  exit 1
fi
exec "{binary}" "$@"
""")
(folder / "queuellm").chmod(0o755)
# Without this file in its home, Ray asks the clouds' metadata servers where it runs, even with usage
# statistics off.
(folder / "ray_bootstrap_config.yaml").write_text("{}")
os.environ |= {
    "HOME": str(folder),
    "PATH": f"{folder}:{os.environ['PATH']}",
    "RAY_USAGE_STATS_ENABLED": "0",
    # On every system, this binds Ray to loopback.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
from ray.cluster_utils import Cluster

source = folder / "in.parquet"
pq.write_table(pa.table({"id": range(40), "text": [f"review {n % 37}" for n in range(40)]}), source)
node = {"object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, **node})
try:
    for _ in range(2):
        cluster.add_node(num_cpus=1, **node)
    spread = [sys.executable, example, source, folder / "ray.parquet", "--blocks=4", "--cpus=1"]
    environment = os.environ | {"RAY_ADDRESS": cluster.address}
    subprocess.run([*spread, "--", *options], env=environment, check=True)
finally:
    cluster.shutdown()
subprocess.run([binary, "batch", "-i", source, "-o", folder / "one.parquet", *options], check=True)

one, many = (pq.read_table(folder / name) for name in ["one.parquet", "ray.parquet"])
assert (folder / "killed").exists() and (folder / "calls").read_text().count("\n") == 5
assert len(set(one["answer"].to_pylist())) > 20 and many.equals(one)
print(f"{many.num_rows} rows are the same")
