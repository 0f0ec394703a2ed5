"""Retrain the registered model `monthly` on the rows before each END date. A scheduler passes one date in each run.

    python monthly.py TABLE.parquet TARGET TIME_COLUMN END...

A run that was interrupted can be repeated. The script writes to the current directory.
"""

import argparse

import pandas as pd

import sealtune

MODEL = "monthly"
RECENT_ROW_COUNT = 1000


def predict_with_champion(rows: pd.DataFrame) -> "pd.Series | None":
    try:
        return sealtune.predict(f"models:/{MODEL}@champion", rows)["prediction"]
    except sealtune.InputError:  # there is no champion yet
        return None


def retrain_model(table: pd.DataFrame, end: str, args: argparse.Namespace) -> str:
    """Tune, test, finalize and promote. Return a line for the scheduler's log."""
    rows = table[table[args.time] < end].sort_values(args.time)
    settings = {"target": args.target, "time": args.time, "trials": args.trials, "quiet": True}
    study = sealtune.tune(rows, name=f"{MODEL}-{end}", fresh_test=True, **settings)
    try:
        result = study.test()
    except sealtune.RefusedError as refusal:
        if refusal.earlier is None:
            raise
        result = refusal.earlier.result  # an earlier run has tested these rows
    study.finalize()

    recent_rows = rows.tail(RECENT_ROW_COUNT)
    previous_predictions = predict_with_champion(recent_rows)
    try:
        outcome = f"version {study.promote(MODEL, require_tested=True).version} is the champion"
    except sealtune.PromotionDeclinedError as error:
        return f"test F1 {result.f1:.3f}; declined. {error.promotion.reason}"
    # This check of the deployed model stands for your monitoring. It reads no labels.
    if previous_predictions is not None:
        changed_fraction = (predict_with_champion(recent_rows) != previous_predictions).mean()
        if changed_fraction > args.max_changed_fraction:
            restored_version = sealtune.rollback(MODEL).version
            outcome = f"rolled back to version {restored_version}, because {changed_fraction:.0%} of decisions changed"
    return f"test F1 {result.f1:.3f}; {outcome}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("table", "target", "time"):
        parser.add_argument(name)
    parser.add_argument("ends", nargs="+")
    parser.add_argument("--trials", type=int, default=24)
    parser.add_argument("--max-changed-fraction", type=float, default=0.25)
    arguments = parser.parse_args()
    for end_date in arguments.ends:
        print(f"{end_date}: {retrain_model(pd.read_parquet(arguments.table), end_date, arguments)}", flush=True)
