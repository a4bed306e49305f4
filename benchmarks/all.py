"""Every benchmark, one after the other. Run nothing else meanwhile."""

import subprocess
import sys
from pathlib import Path

for name in (
    "main",
    "gradient",
    "hard_loops",
    "sliding",
    "growth",
    "dead_time",
    "tuning",
    "fit",
    "scale",
    "suite",
    "export",
    "proofs",
    "waits",
    "verbs",
):
    print(f"## {name}\n", flush=True)
    subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")], check=True)
