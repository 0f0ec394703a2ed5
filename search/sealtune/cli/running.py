"""Handles output, errors and the exit status for every command."""

import atexit
import codecs
import gc
import io
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from typing import Any, TextIO

import typer
from typer.core import TyperGroup

from sealtune.errors import SealtuneError
from sealtune.review.messages import replace_keywords

PrintResult = Callable[[dict[str, Any], Sequence[Any]], None]
"""Prints a result, which is passed both as JSON values and as lines and tables."""
_MESSAGE_KEYS = ("error", "reason", "warnings", "notices")
_is_json_pending: ContextVar[bool] = ContextVar("is_json_pending", default=False)
"""Whether the command line has `--json` and its one object has not been printed yet."""


class JsonErrorGroup(TyperGroup):
    """Prints the JSON object for failures that `run_command` does not handle: usage errors and unexpected errors."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _is_json_pending.set(any(argument.partition("=")[0] == "--json" for argument in args))
        with _print_failure_as_json():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _print_failure_as_json():
            return super().invoke(ctx)


@contextmanager
def _print_failure_as_json() -> Iterator[None]:
    try:
        yield
    except typer.Exit:
        raise
    except BaseException as error:
        from sealtune.tracking.store import redact_secrets

        # Typer's usage errors have no public base class in all supported versions.
        message = error.format_message() if hasattr(error, "format_message") else f"{type(error).__name__}: {error}"
        _print_json_once({"error": redact_secrets(message)}, sys.stdout)
        raise


def _print_json_once(values: dict[str, Any], file: TextIO) -> None:
    if _is_json_pending.get():
        print(json.dumps(values), file=file, flush=True)
        _is_json_pending.set(False)


@contextmanager
def run_command(as_json: bool, interrupt_hint: str = "") -> Iterator[PrintResult]:
    # Imports create millions of long-lived objects. Garbage collection over them would take a third of the run time.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    from sealtune.storage.io import translate_storage_errors
    from sealtune.storage.library_scope import get_default_environment
    from sealtune.tuning.progress import create_console, escape_control_characters, message_formatter

    os.environ.update(get_default_environment() | os.environ)
    _replace_unencodable_output()
    stdout = sys.stdout
    message_formatter.set(replace_keywords)

    def replace_in_messages(messages: str | list[str]) -> str | list[str]:
        return replace_keywords(messages) if isinstance(messages, str) else list(map(replace_keywords, messages))

    def print_result(values: dict[str, Any], parts: Sequence[Any]) -> None:
        if as_json:
            messages = {key: replace_in_messages(values[key]) for key in _MESSAGE_KEYS if key in values}
            _print_json_once(values | messages, stdout)
            return
        console = create_console(stderr=False)
        console.file = stdout
        if not stdout.isatty():  # do not wrap piped output
            console.width = 1000
        for part in parts:
            console.print(escape_control_characters(replace_keywords(part)) if isinstance(part, str) else part)

    for stop_signal in (signal.SIGINT, signal.SIGTERM):  # a script's background jobs inherit SIGINT as ignored
        signal.signal(stop_signal, signal.default_int_handler)
    try:
        # Keep the output of libraries and user code out of the result.
        with redirect_stdout(sys.stderr), translate_storage_errors():
            yield print_result
    except (SealtuneError, KeyboardInterrupt) as caught:
        error = caught if isinstance(caught, SealtuneError) else SealtuneError(f"Stopped. {interrupt_hint}".strip())
        create_console(stderr=True).print(escape_control_characters(replace_keywords(str(error))), style="red")
        if as_json:
            print_result({"error": str(error), **error.get_details()}, [])
        raise typer.Exit(error.exit_status) from None


def _replace_unencodable_output() -> None:
    """Print `+/-` for `±`, and an escape sequence for any other character that the locale's encoding lacks."""

    def replace_characters(error: UnicodeError) -> tuple[str, int]:
        assert isinstance(error, UnicodeEncodeError)
        text = error.object[error.start : error.end].replace("±", "+/-")
        return text.encode("ascii", "backslashreplace").decode(), error.end

    codecs.register_error("sealtune", replace_characters)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="sealtune")
