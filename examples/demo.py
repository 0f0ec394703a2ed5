"""An end-to-end run on scikit-learn's Wisconsin breast cancer data set (Wolberg, Street and Mangasarian).

It runs in ./demo with a temporary ledger, so it can be repeated.
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from sklearn.datasets import load_breast_cancer

DIRECTORY = Path("demo").absolute()
MARKER = DIRECTORY / ".made-by-the-demo"
COMMAND = Path(sys.executable).with_name("sealtune")


def run_cli(arguments: str, expected_status: int = 0) -> None:
    print(f"\n$ sealtune {arguments}", flush=True)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MLFLOW_", "SEALTUNE_"))}
    environment["SEALTUNE_LEDGER"] = str(DIRECTORY / "ledger")
    status = subprocess.run([COMMAND, *shlex.split(arguments)], cwd=DIRECTORY, env=environment).returncode
    if status != expected_status:
        sys.exit(f"The command exited with status {status}, expected {expected_status}.")


if MARKER.exists():
    shutil.rmtree(DIRECTORY)
elif DIRECTORY.exists():
    sys.exit(f"{DIRECTORY} was not created by the demo. Move it, or run the demo in another directory.")
DIRECTORY.mkdir()
MARKER.touch()
cancer = load_breast_cancer(as_frame=True)
table = cancer.data.assign(diagnosis=cancer.target_names[cancer.target])
table[:-5].to_csv(DIRECTORY / "tumours.csv", index=False)
cancer.data[-5:].to_csv(DIRECTORY / "new_rows.csv", index=False)

run_cli("tune tumours.csv --target diagnosis")
run_cli("status tumours")
run_cli("test tumours")
run_cli("test tumours", expected_status=3)
run_cli("promote tumours")
run_cli("predict models:/tumours@champion new_rows.csv")
print(
    f"\nTo review the study in MLflow's UI:\n  cd demo && {shlex.quote(os.path.relpath(COMMAND, DIRECTORY))} ui tumours"
)
