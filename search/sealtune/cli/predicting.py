"""Implements `sealtune predict`."""

import json
import sys
from contextlib import suppress
from pathlib import Path

from sealtune.cli.running import PrintResult
from sealtune.data import new_rows
from sealtune.errors import InputError
from sealtune.registry.lookup import resolve_model
from sealtune.storage.workspace import Workspace
from sealtune_objectives.atomic_write import open_atomic


def write_predictions(
    model: str, data: Path, output: Path | None, as_json: bool, print_result: PrintResult, encoding: str | None
) -> None:
    if output and output.resolve() == data.resolve():
        raise InputError(f"--output would overwrite the input file {data}. Choose another path.")
    schema, predict = resolve_model(Workspace(), model)
    predictions = new_rows.predict_rows(schema, predict, data, encoding)
    values = {"model": model, "rows": len(predictions)}
    if output:
        is_pipe_or_device = output.exists() and not output.is_file()
        with output.open("wb") if is_pipe_or_device else open_atomic(output) as file:
            new_rows.write_csv(schema.classes, predictions, file)
        print_result(values | {"output": str(output)}, [f"Wrote {len(predictions):,} predictions to {output}"])
    elif as_json:
        records = json.loads(predictions.to_json(orient="records", double_precision=15))
        print_result(values | {"predictions": records}, [])
    elif sys.__stdout__:
        with suppress(BrokenPipeError), open(sys.__stdout__.fileno(), "wb", closefd=False) as file:  # e.g. `| head`
            new_rows.write_csv(schema.classes, predictions, file)
