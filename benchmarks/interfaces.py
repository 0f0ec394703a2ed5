"""Time complete programs that use the Python API, and their equivalents without sealtune, on two tables."""

import sys
from pathlib import Path

from harness import create_sandbox, print_heading, print_row, run_parts

TABLES = {"ozone_8hr": "class", "adult": "income"}
PREAMBLE = """
import sys, lightgbm, pandas
frame, target = pandas.read_csv(sys.argv[1]), sys.argv[2]
frame = frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), "category"))
def make_classifier(leaves=31):
    return lightgbm.LGBMClassifier(num_leaves=leaves, n_jobs=1, verbose=-1)
"""
PROGRAMS = {
    "LightGBM alone, 24 settings in five folds": """
from sklearn.model_selection import GridSearchCV
rows = frame.sample(frac=0.8, random_state=0)
GridSearchCV(make_classifier(), {"num_leaves": range(8, 56, 2)}, n_jobs=-1).fit(rows.drop(columns=target), rows[target])
""",
    "`tune(fit=)` of the same, without pruning or baselines": """
import optuna, sealtune
def fit(params, train, validation):
    return make_classifier(params["leaves"]).fit(train.inputs, train.labels)
space = {"leaves": optuna.distributions.IntDistribution(8, 54)}
sealtune.tune(frame, target=target, fit=fit, space=space, folds=5, prune=False, baselines=False, random_split=True)
""",
    "LightGBM alone, one fit and one score": """
rows = frame.sample(frac=0.8, random_state=0)
test = frame.drop(rows.index)
make_classifier().fit(rows.drop(columns=target), rows[target]).score(test.drop(columns=target), test[target])
""",
    "`seal`, that fit, and `test`": """
import sealtune
split = sealtune.seal(frame, target=target, name="s", random_split=True)
split.test(make_classifier().fit(split.development.drop(columns=target), split.development[target]))
""",
    "`tune`, a default study": """
import sealtune
sealtune.tune(frame, target=target, random_split=True)
""",
    "`SealtuneClassifier`, fit and predict": """
import sealtune
rows = frame.sample(frac=0.8, random_state=0)
sealtune.SealtuneClassifier().fit(rows.drop(columns=target), rows[target]).predict(frame.drop(columns=target))
""",
}


def benchmark_programs(data_directory: Path) -> None:
    print_heading("Seconds", *TABLES)
    for title, program in PROGRAMS.items():
        seconds = []
        for table, target in TABLES.items():
            with create_sandbox() as sandbox:
                run = sandbox.measure_process(
                    sys.executable, "-c", PREAMBLE + program, data_directory / "tables" / f"{table}.csv", target
                )
            seconds.append(f"{run.seconds:.1f}")
        print_row(title, *seconds)


if __name__ == "__main__":
    run_parts(__doc__, {"programs": benchmark_programs})
