"""Defines the commands and their flags. Commands import their dependencies lazily, which keeps `--help` fast."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import sealtune
from sealtune.cli.running import JsonErrorGroup, run_command
from sealtune.errors import InputError

app = typer.Typer(
    cls=JsonErrorGroup,
    help="Tune a PyTorch classifier on a table, track it in MLflow, and test it once.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def _list_study_names() -> list[str]:
    from sealtune.storage.study_store import StudyStore
    from sealtune.storage.workspace import Workspace

    return [study.name for study in StudyStore.list_all(Workspace())]


StudyName = Annotated[str, Argument(metavar="STUDY", help="The study's name.", autocompletion=_list_study_names)]
OptionalStudy = Annotated[
    str | None, Argument(metavar="[STUDY]", help="A study name.", autocompletion=_list_study_names)
]
Json = Annotated[bool, Option("--json", help="Print one JSON object to stdout.")]
AllowCodeChange = Annotated[bool | None, Option("--allow-code-change", help="Continue although your code changed.")]
Encoding = Annotated[str | None, Option(metavar="NAME", help="Encoding of a non-UTF-8 text file, such as cp1252.")]


def _declare_column(flag: str, text: str) -> Any:
    return Option(flag, metavar="COL", help=text)


def _declare_function(text: str) -> Any:
    return Option(metavar="MODULE:FUNCTION", help=text)


@app.command()
def tune(
    context: typer.Context,
    data: Annotated[Path, Argument(help="CSV, Parquet, xlsx or JSON Lines; text may be gzipped.")],
    target: Annotated[str | None, _declare_column("--target", "The column to predict.")] = None,
    name: Annotated[str | None, Option(help="The study's name. Default: the file name.")] = None,
    positive: Annotated[
        str | None, Option(metavar="LABEL", help="The positive class. Default: 1, or the rarer.")
    ] = None,
    drop: Annotated[list[str] | None, _declare_column("--drop", "Exclude this column. Repeatable.")] = None,
    keep: Annotated[list[str] | None, _declare_column("--keep", "Never auto-drop this column. Repeatable.")] = None,
    category: Annotated[list[str] | None, _declare_column("--category", "Read as categorical. Repeatable.")] = None,
    number: Annotated[list[str] | None, _declare_column("--number", "Read as numeric. Repeatable.")] = None,
    id: Annotated[str | None, _declare_column("--id", "The row id column, used to match rows.")] = None,
    weight: Annotated[str | None, _declare_column("--weight", "Weight each row in the training loss.")] = None,
    decimal: Annotated[str | None, Option(metavar=".|,", help="Decimal separator, if ambiguous.")] = None,
    date_order: Annotated[str | None, Option(metavar="day-first|month-first", help="Date order, if ambiguous.")] = None,
    encoding: Encoding = None,
    test_data: Annotated[Path | None, Option(help="Seal this file as the test set.")] = None,
    validation_data: Annotated[Path | None, Option(help="Validate on this file.")] = None,
    group: Annotated[str | None, _declare_column("--group", "Keep each group in one partition and fold.")] = None,
    time: Annotated[str | None, _declare_column("--time", "Test on the latest rows; folds chain forward.")] = None,
    gap: Annotated[str | None, Option(metavar="7d", help="Time excluded between partitions.")] = None,
    stratify: Annotated[str | None, _declare_column("--stratify", "Also stratify by this column.")] = None,
    random_split: Annotated[bool | None, Option("--random-split", help="Split dependent rows randomly.")] = None,
    dry_run: Annotated[bool | None, Option("--dry-run", help="Show the columns and the split; write nothing.")] = None,
    fresh_test: Annotated[bool | None, Option("--fresh-test", help="Seal rows that no study has used.")] = None,
    resplit: Annotated[bool | None, Option("--resplit", help="Seal former development rows.")] = None,
    slices: Annotated[list[str] | None, _declare_column("--slice", "A test slice column. Repeatable.")] = None,
    metrics: Annotated[
        list[str] | None, Option("--metric", metavar="MODULE:FUNCTION", help="A custom test metric. Repeatable.")
    ] = None,
    trials: Annotated[int | None, Option(help="Total number of trials. Default: 24.")] = None,
    timeout: Annotated[str | None, Option(metavar="10m", help="Stop the search after this duration.")] = None,
    folds: Annotated[int | None, Option(help="Number of folds; 1 is a holdout. Default: from the data.")] = None,
    hidden: Annotated[str | None, Option(metavar="96,64", help="Widths of the hidden layers.")] = None,
    batch_size: Annotated[int | None, Option(help="Rows per batch. Default: from the data.")] = None,
    max_epochs: Annotated[int | None, Option(help="Maximum epochs per fold. Default: 150.")] = None,
    refit: Annotated[
        bool | None, Option("--refit/--no-refit", help="Ship one model of all development rows. Default: with --time.")
    ] = None,
    prune: Annotated[bool | None, Option("--prune/--no-prune", help="Prune weak trials between folds.")] = None,
    sampler: Annotated[str | None, Option(metavar="tpe|random|qmc|grid", help="Default: tpe.")] = None,
    pruner: Annotated[str | None, _declare_function("Creates an Optuna pruner. Default: by fold rank.")] = None,
    callbacks: Annotated[
        list[str] | None, Option("--callback", metavar="MODULE:FUNCTION", help="An Optuna callback. Repeatable.")
    ] = None,
    seed: Annotated[int | None, Option(help="Seeds the search and the folds, but not the test split.")] = None,
    device: Annotated[str | None, Option(metavar="auto|cpu|cuda|cuda:N", help="Default: auto.")] = None,
    workers: Annotated[int | None, Option(help="Worker processes; 0 trains in process. Default: automatic.")] = None,
    config: Annotated[Path | None, Option(help="A TOML file of settings; flags override it.")] = None,
    network: Annotated[str | None, _declare_function("Builds a custom network.")] = None,
    augment: Annotated[str | None, _declare_function("Transforms each training batch of --network.")] = None,
    loss: Annotated[str | None, _declare_function("The loss of --network. Default: cross-entropy.")] = None,
    optimizer: Annotated[str | None, _declare_function("Builds the optimizer of --network. Default: Adam.")] = None,
    scheduler: Annotated[str | None, _declare_function("Builds the learning-rate scheduler of --network.")] = None,
    scheduler_interval: Annotated[
        str | None, Option(metavar="step|epoch", help="When --scheduler is stepped. Default: step.")
    ] = None,
    precision: Annotated[
        str | None, Option(metavar="float32|bfloat16", help="Of the forward pass of --network. Default: float32.")
    ] = None,
    grad_clip: Annotated[float | None, Option(help="The maximum gradient norm of --network.")] = None,
    encoder: Annotated[str | None, _declare_function("Returns a frozen module that encodes each row once.")] = None,
    collate_fn: Annotated[str | None, _declare_function("Turns rows into a batch for --encoder.")] = None,
    fit: Annotated[
        str | None, Option(metavar="MODULE:FUNCTION|trees|linear", help="Train another kind of model.")
    ] = None,
    pickle: Annotated[bool | None, Option("--pickle", help="Allow pickling the models of --fit.")] = None,
    baselines: Annotated[bool | None, Option("--baselines/--no-baselines", help="Also fit two baselines.")] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Train on this Ray cluster.")] = None,
    cuda_graphs: Annotated[bool | None, Option(help="Train many copies of --network on a GPU at once.")] = None,
    allow_code_change: AllowCodeChange = None,
    as_json: Json = False,
) -> None:
    """Search for the best regularization, or resume the study of this name."""
    with run_command(as_json, "Finished trials are kept; run the same command again to resume.") as print_result:
        arguments = {key: value for key, value in context.params.items() if key != "as_json" and value not in ((), [])}
        outcome = sealtune.tune(**arguments)
        from sealtune.cli import views

        print_result(*views.build_tune_view(outcome))


@app.command()
def status(
    study: OptionalStudy = None,
    features: Annotated[bool, Option("--features", help="List every column of the study, with its role.")] = False,
    as_json: Json = False,
) -> None:
    """List the studies here, or show one study's leaderboard and the state of its test set."""
    with run_command(as_json) as print_result:
        from sealtune.cli import views

        if features and study is None:
            raise InputError("--features requires a study name.")
        if study is None:
            print_result(*views.build_studies_view(sealtune.studies()))
        elif features:
            print_result(*views.build_features_view(sealtune.Study(study)))
        else:
            print_result(*views.build_study_view(sealtune.Study(study), with_leaderboard=True))


@app.command()
def compare(
    studies: Annotated[list[str], Argument(metavar="STUDY STUDY...", autocompletion=_list_study_names)],
    as_json: Json = False,
) -> None:
    """Compare studies on the validation rows that they share, and show what differs between them."""
    with run_command(as_json) as print_result:
        from sealtune.cli.views import build_comparison_view
        from sealtune.study import compare_studies

        print_result(*build_comparison_view(compare_studies(studies)))


@app.command()
def ui(
    study: OptionalStudy = None,
    port: Annotated[int | None, Option(min=1, max=65535, help="Default: the first free port from 5000.")] = None,
    as_json: Json = False,
) -> None:
    """Serve MLflow's UI for this directory, and print the link to the runs table."""
    with run_command(as_json) as print_result:
        from sealtune.cli.serving import serve_ui

        serve_ui(study, port, print_result)


@app.command()
def report(
    study: StudyName,
    output: Annotated[Path | None, Option(help="Default: STUDY-report.html.")] = None,
    slice_by: Annotated[str | None, _declare_column("--slice", "Slice validation scores by this column.")] = None,
    as_json: Json = False,
) -> None:
    """Write one self-contained HTML page about a study."""
    with run_command(as_json) as print_result:
        path = sealtune.Study(study).report(output, slice_by)
        print_result({"study": study, "report": str(path)}, [f"Wrote {path}"])


@app.command()
def select(
    study: StudyName,
    trial: Annotated[int | None, Option(help="Select this trial instead of the best.")] = None,
    ensemble: Annotated[bool, Option("--ensemble", help="Average the four best trials and boosted trees.")] = False,
    threshold: Annotated[float | None, Option(help="Predict positive above this probability.")] = None,
    min_precision: Annotated[float | None, Option(help="Maximize recall at this precision.")] = None,
    min_recall: Annotated[float | None, Option(help="Maximize precision at this recall.")] = None,
    false_alarm_cost: Annotated[float | None, Option(help="Cost of a false positive. Requires --miss-cost.")] = None,
    miss_cost: Annotated[float | None, Option(help="Cost of a false negative.")] = None,
    allow_code_change: AllowCodeChange = None,
    as_json: Json = False,
) -> None:
    """Choose a trial, the ensemble or an operating point. With no flags, undo the choice."""
    with run_command(as_json) as print_result:
        from sealtune.cli import views

        loaded_study = sealtune.Study(study)
        loaded_study.select(
            trial,
            ensemble=ensemble,
            threshold=threshold,
            min_precision=min_precision,
            min_recall=min_recall,
            false_alarm_cost=false_alarm_cost,
            miss_cost=miss_cost,
            allow_code_change=bool(allow_code_change),
        )
        print_result(*views.build_study_view(loaded_study, with_leaderboard=False))


@app.command("test")
def run_test(study: StudyName, as_json: Json = False) -> None:
    """Score the model on the sealed rows. This works once."""
    with run_command(as_json, "Run the same command again: the same model may finish its test.") as print_result:
        from sealtune.cli import views

        loaded_study = sealtune.Study(study)
        print_result(*views.build_test_view(loaded_study, loaded_study.claim_test()))


@app.command()
def finalize(study: StudyName, allow_code_change: AllowCodeChange = None, as_json: Json = False) -> None:
    """After the test, train the tested recipe once more, on the development and test rows."""
    with run_command(as_json, "Run the same command again to continue.") as print_result:
        from sealtune.cli import views

        loaded_study = sealtune.Study(study)
        loaded_study.finalize(allow_code_change=bool(allow_code_change))
        print_result(*views.build_study_view(loaded_study, with_leaderboard=False))


@app.command()
def promote(
    study: StudyName,
    model: Annotated[str | None, Option(metavar="NAME", help="Default: the study's name.")] = None,
    replace: Annotated[bool, Option("--replace", help="Make it the champion without comparing.")] = False,
    require_tested: Annotated[bool, Option("--require-tested", help="Decline a model without a test result.")] = False,
    min_f1: Annotated[float | None, Option(help="Decline a model whose validation F1 is below this.")] = None,
    as_json: Json = False,
) -> None:
    """Register the model. It becomes champion if it beats the current one, or ties and has newer data."""
    with run_command(as_json) as print_result:
        from sealtune.cli import views

        promotion = sealtune.Study(study).promote(model, replace=replace, require_tested=require_tested, min_f1=min_f1)
        print_result(*views.build_promotion_view(promotion))


@app.command()
def rollback(name: Annotated[str, Argument(help="The registered model.")], as_json: Json = False) -> None:
    """Move the champion alias back to the previous champion."""
    with run_command(as_json) as print_result:
        from sealtune.cli import views

        print_result(*views.build_promotion_view(sealtune.rollback(name)))


@app.command()
def delete(
    study: StudyName,
    yes: Annotated[bool, Option("--yes", help="Skip the confirmation.")] = False,
    as_json: Json = False,
) -> None:
    """Delete a study and its files. Registered models are kept, and a spent test stays spent."""
    with run_command(as_json) as print_result:
        from sealtune.cli import views
        from sealtune.lifecycle.delete import open_for_deletion
        from sealtune.storage.workspace import Workspace

        loaded_study = sealtune.Study(open_for_deletion(Workspace(), study))
        if not yes and not _ask_confirmation(f"Permanently delete {study!r}, its trials and unregistered models?"):
            raise InputError("Nothing was deleted. Pass --yes to skip the confirmation.")
        print_result(*views.build_deletion_view(study, loaded_study.delete()))


def _ask_confirmation(question: str) -> bool:
    try:
        return typer.confirm(question, err=True)
    except typer.Abort:  # stdin is closed, or the user pressed Ctrl-C
        return False


@app.command()
def predict(
    model: Annotated[str, Argument(metavar="STUDY|models:/NAME@champion")],
    data: Annotated[Path, Argument(help="The rows to predict.")],
    output: Annotated[Path | None, Option(help="Default: stdout.")] = None,
    encoding: Encoding = None,
    as_json: Json = False,
) -> None:
    """Write predictions and probabilities as CSV, in input order."""
    with run_command(as_json) as print_result:
        from sealtune.cli.predicting import write_predictions

        write_predictions(model, data, output, as_json, print_result, encoding)
