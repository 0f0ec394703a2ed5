"""The settings model that the flags, the TOML file and the Python keywords share."""

import difflib
import math
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from sealtune.errors import InputError

TEST_REPORT_SETTINGS = ("metrics", "slices")
RECIPE_FUNCTIONS = ("augment", "loss", "optimizer", "scheduler", "collate_fn")
"""The settings that name a function for the training loop of `network`."""
ENCODER_AUGMENTATION_MESSAGE = (
    "`encoder` runs once for each row, so it excludes `augment`, `eval_dataset` and an augmented Dataset. Pass the "
    "rows without random transforms, or put the encoder inside `network`."
)
SAMPLER_NAMES = ("tpe", "random", "qmc", "grid")
SPACE_VERSION = 2
"""Increases whenever a default range or value in tuning/default_spaces.py changes."""
_OPTUNA_SETTINGS = ("sampler", "pruner", "callbacks", "enqueue")
_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def _parse_seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not (match := re.fullmatch(r"(\d+\.?\d*) ?([smhd]?)", value.strip())):
        raise ValueError(f"requires a number and a unit, such as 90s, 10m, 2h or 7d, got {value!r}")
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]]


def _parse_gap(value: Any) -> Any:
    """Validate `gap`, but keep a duration as text: only the time column determines whether a unit is required."""
    length = _parse_seconds(value)
    return value.strip() if isinstance(value, str) and value.strip()[-1].isalpha() else length


def _wrap_scalar(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


def _drop_none_values(space: Any) -> Any:
    return {name: value for name, value in space.items() if value is not None} if isinstance(space, dict) else space


def _to_builtin(value: Any) -> Any:
    """Convert a NumPy scalar or array to Python's own types."""
    return value.tolist() if hasattr(value, "tolist") else value


def _parse_dimension(value: Any) -> dict[str, Any]:
    """Convert a value, a pair of bounds, a list of choices or an Optuna distribution to the form of a TOML table."""
    if type(value).__module__ == "optuna.distributions":  # importing Optuna here would delay the first worker
        value = vars(value)
    elif not isinstance(value, dict):
        values = list(value) if isinstance(value, list | tuple) else [value]
        is_range = len(values) in (1, 2) and all(type(_to_builtin(item)) in (int, float) for item in values)
        value = {"low": values[0], "high": values[-1]} if is_range else {"choices": values}
    if set(value) == {"choices"}:
        choices = tuple(map(_to_builtin, value["choices"]))
        if not choices or not all(isinstance(choice, int | float | str | None) for choice in choices):
            raise ValueError(f"choices must be numbers, strings, booleans or None, got {list(choices)}")
        return {"choices": choices}
    if not {"low", "high"} <= set(value) <= {"low", "high", "log", "step"}:
        raise ValueError(f"requires either choices, or low and high with an optional log or step, got {list(value)}")
    low, high, log, step = (_to_builtin(value.get(key)) for key in ("low", "high", "log", "step"))
    numbers = (low, high) if step is None else (low, high, step)
    if not all(type(number) in (int, float) and math.isfinite(number) for number in numbers):
        raise ValueError(f"requires finite numbers, got low={low!r}, high={high!r}, step={step!r}")
    if low > high:
        raise ValueError(f"requires low <= high, got low={low}, high={high}")
    return {"low": low, "high": high, "log": log, "step": step}


def _parse_space(value: Any) -> Any:
    """Validate `space` as a function name or as a dict. A union type would report each error twice."""
    return value if isinstance(value, str) and ":" in value else _DIMENSIONS.validate_python(value)


def _validate_sampler(name: str) -> str:
    if name not in SAMPLER_NAMES and ":" not in name:
        raise ValueError(f"must be one of {', '.join(SAMPLER_NAMES)}, or an Optuna sampler, got {name!r}")
    return name


def _validate_name(name: str) -> str:
    if not name.strip() or not name.isprintable() or name.startswith(("models:/", "sealtune-")):
        raise ValueError(f"must be printable and start with neither 'models:/' nor 'sealtune-', got {name!r}")
    return name


Text = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, int | float) else value)]
Names = Annotated[tuple[Text, ...], BeforeValidator(_wrap_scalar)]
Duration = Annotated[float, BeforeValidator(_parse_seconds), Field(ge=0)]
DimensionName = Annotated[str, Field(pattern=r"^\w+([.-]\w+)*$", max_length=200)]  # MLflow's rule for param names
Space = Annotated[
    dict[DimensionName, Annotated[dict[str, Any], BeforeValidator(_parse_dimension)]],
    BeforeValidator(_drop_none_values),
]
_DIMENSIONS = TypeAdapter[dict[str, dict[str, Any]]](Space)
EnqueuedParams = Annotated[
    tuple[dict[str, Annotated[bool | int | float | str | None, BeforeValidator(_to_builtin)]], ...],
    BeforeValidator(lambda value: [value] if isinstance(value, dict) else value),
]
HiddenSizes = Annotated[
    tuple[Annotated[int, Field(ge=2, le=8192)], ...],
    BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else _wrap_scalar(value)),
    Field(min_length=1, max_length=16),
]


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class LocaleOptions(_StrictModel):
    """The number and date conventions of a file whose values are ambiguous."""

    decimal: Literal[".", ","] | None = None
    date_order: Literal["day-first", "month-first"] | None = None


class Settings(LocaleOptions):
    """The arguments of `tune`, except for the data. docs/settings.md describes each field."""

    target: Text
    name: Annotated[str, Field(max_length=200), AfterValidator(_validate_name)] = "study"
    positive: Text | None = None
    drop: Names = ()
    keep: Names = ()
    category: Names = ()
    number: Names = ()
    encoding: str | None = None
    id: Text | None = None
    weight: Text | None = None

    group: Text | None = None
    time: Text | None = None
    gap: Annotated[Annotated[float, Field(ge=0)] | str, BeforeValidator(_parse_gap)] = 0.0
    stratify: Text | None = None
    fresh_test: bool = False
    resplit: bool = False
    random_split: bool = False
    dry_run: bool = False
    allow_code_change: Annotated[bool, Field(exclude=True)] = False
    """It applies to one call, so it is not stored."""
    slices: Names = ()
    metrics: Names = ()

    trials: Annotated[int, Field(ge=1, le=100_000)] = 24
    timeout: Duration | None = None
    folds: Annotated[int, Field(ge=1, le=20)] | None = None
    hidden: HiddenSizes | None = None
    batch_size: Annotated[int, Field(ge=1)] | None = None
    max_epochs: Annotated[int, Field(ge=1, le=10_000)] = 150
    prune: bool = True
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    space: Annotated[dict[str, dict[str, Any]] | str, BeforeValidator(_parse_space)] = {}
    sampler: Annotated[str, AfterValidator(_validate_sampler)] = "tpe"
    pruner: str | None = None
    callbacks: Names = ()
    enqueue: EnqueuedParams = ()
    network: str | None = None
    augment: str | None = None
    loss: str | None = None
    optimizer: str | None = None
    scheduler: str | None = None
    scheduler_interval: Literal["step", "epoch"] | None = None
    """None means "step", and makes a new study check that the schedule suits it."""
    precision: Literal["float32", "bfloat16"] = "float32"
    grad_clip: Annotated[float, Field(gt=0)] | None = None
    collate_fn: str | None = None
    encoder: str | None = None
    fit: str | None = None
    pickle: bool = False
    standardise: bool | None = None
    """Loading a single array replaces None with the learner's default. For other data it has no effect, and is None."""
    baselines: bool = True
    refit: bool | None = None
    """Creating a study with `time` replaces None with True. In a stored study, None means False."""

    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    workers: Annotated[int, Field(ge=0, le=1024)] | None = None
    loader_workers: Annotated[int, Field(ge=0, le=256)] | None = None
    ray: str | None = None
    cuda_graphs: bool = False

    _space_version: int = SPACE_VERSION

    @model_validator(mode="before")
    @classmethod
    def _set_default_trial_count(cls, values: Any) -> Any:
        is_user_fit = isinstance(values, dict) and ":" in str(values.get("fit"))
        return {"trials": 1} | values if is_user_fit and not values.get("space") else values

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        for first, second in (
            ("fresh_test", "resplit"),
            ("random_split", "group"),
            ("random_split", "time"),
            ("network", "hidden"),
            ("fit", "network"),
            ("fit", "hidden"),
            ("fit", "batch_size"),
        ):
            if getattr(self, first) and getattr(self, second):
                raise ValueError(f"`{first}` and `{second}` are mutually exclusive")
        requirements = {"gap": "time", "pickle": "fit", "scheduler_interval": "scheduler"}
        requirements |= dict.fromkeys([*RECIPE_FUNCTIONS, "grad_clip"], "network")
        del requirements["collate_fn"]  # `fit` and `seal` take it too
        if self.collate_fn or self.encoder:
            del requirements["pickle"]  # they are pickled themselves
        for setting, required in requirements.items():
            if getattr(self, setting) and not getattr(self, required):
                raise ValueError(f"`{setting}` requires `{required}`")
        for function, name in (("loss", "class_weight"), ("optimizer", "decay_form")):
            if getattr(self, function) and isinstance(self.space, dict) and name in self.space:
                raise ValueError(f"`space.{name}` applies only to the default {function}, so it excludes `{function}`")
        if self.encoder and self.augment:
            raise ValueError(ENCODER_AUGMENTATION_MESSAGE)
        if self.precision != "float32" and not self.network:
            raise ValueError("`precision` requires `network`")
        if self.batch_size and not self.fit and isinstance(self.space, dict) and "batch_size" in self.space:
            raise ValueError("`batch_size` and `space.batch_size` are mutually exclusive")
        if self.pruner and not self.prune:
            raise ValueError("`pruner` has no effect with `prune=False`")
        if self.ray and self.workers == 0:
            raise ValueError("`workers=0` trains in the calling process, so it excludes `ray`")
        return self

    @property
    def gap_length(self) -> float:
        """`gap` in seconds, or in the unit of a numeric time column."""
        return float(_parse_seconds(self.gap))

    @property
    def keeps_text(self) -> bool:
        """Whether free-text columns are features, which only a user's `fit` function or `encoder` supports."""
        return ":" in str(self.fit) or bool(self.encoder)

    @property
    def space_version(self) -> int:
        """The version of the defaults that complete `space`. Users cannot set it."""
        return self._space_version

    def with_space_version(self, version: int) -> Self:
        settings = self.model_copy()
        settings._space_version = version
        return settings

    def describe_changes_from(self, stored: "Settings") -> list[str]:
        """Describe each change that makes stored trials incomparable with new ones. `space` is compared elsewhere."""
        ignored = {
            "trials",
            "timeout",
            "prune",
            "device",
            "workers",
            "cuda_graphs",
            "loader_workers",
            "ray",
            "fresh_test",
            "resplit",
            "dry_run",
            "space",
        }
        ignored |= {"baselines", "refit", "encoding", "random_split", *TEST_REPORT_SETTINGS, *_OPTUNA_SETTINGS}
        if self.fit:  # it has no effect, but a stored study may have it
            ignored.add("max_epochs")
        if "epoch" not in (self.scheduler_interval, stored.scheduler_interval):
            ignored.add("scheduler_interval")
        if self.standardise is None:
            ignored.add("standardise")
        return describe_changes(stored.model_dump(exclude=ignored), self.model_dump(exclude=ignored))


class SealSettings(Settings):
    """The settings of `seal`. Its model is trained elsewhere, and may use any column."""

    @property
    def keeps_text(self) -> bool:
        return True


def describe_changes(
    before: Mapping[str, Any], after: Mapping[str, Any], prefix: str = "", to_text: Callable[[Any], str] = repr
) -> list[str]:
    def format_value(value: Any) -> str:
        return "unset" if value in (None, ()) else to_text(value)

    changed = [key for key in {**before, **after} if before.get(key) != after.get(key)]
    return [
        f"{prefix}{key} was {format_value(before.get(key))} and is now {format_value(after.get(key))}"
        for key in changed
    ]


def check_space_is_unambiguous(space: Any) -> None:
    """Refuse a list of two integers. It is a range in TOML, which has no tuples, but it looks like two choices."""
    for name, values in space.items() if isinstance(space, Mapping) else ():
        is_pair = isinstance(values, list) and len(values) == 2
        if is_pair and all(isinstance(value, Integral) and not isinstance(value, bool) for value in values):
            low, high = values
            raise InputError(
                f"`space.{name}` is ambiguous. Write `({low}, {high})` for a range, or "
                f"`{{'choices': [{low}, {high}]}}` for these two values."
            )


def read_config(path: Path) -> dict[str, Any]:
    """Read a TOML file of settings. Data paths in it are relative to the file's directory."""
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"The `config` file {path} cannot be read: {error}") from None
    values = {key.replace("-", "_"): value for key, value in values.items()}
    return values | {key: path.parent / str(values[key]) for key in ("test_data", "validation_data") if key in values}


M = TypeVar("M", bound=BaseModel)


def validate_settings(model: type[M], values: dict[str, Any]) -> M:
    """Return `values` as a `model`, or raise one `InputError` that lists every invalid setting."""
    try:
        return model.model_validate({key: _convert_numpy_values(value) for key, value in values.items()})
    except ValidationError as error:
        lines = []
        for detail in error.errors():
            location = ".".join(map(str, detail["loc"]))
            message = detail["msg"].removeprefix("Value error, ")
            if detail["type"] == "extra_forbidden":
                known_names = [*model.model_fields, "test_data", "validation_data"]
                message = "no such setting." + suggest_close_match(str(detail["loc"][-1]), known_names)
            if detail["type"] == "missing" and location == "target":
                message = "set `target` to the column to predict."
            lines.append(f"  {location}: {message}" if location else f"  {message}")
        raise InputError("\n".join(["Invalid settings:", *lines])) from None


def _convert_numpy_values(value: Any) -> Any:
    value = _to_builtin(value)
    return [_to_builtin(item) for item in value] if isinstance(value, list | tuple) else value


def suggest_close_match(word: str, known_names: Iterable[str]) -> str:
    matches = difflib.get_close_matches(word, list(known_names), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""
