"""The source files that are copied into a logged model, and that its digest covers."""

import json
from contextlib import suppress
from pathlib import Path

from sealtune_objectives import inference
from sealtune_objectives.atomic_write import write_atomic

ENTRY_FILE = "model_entry.py"


def pin_prediction_code(path: Path) -> dict[str, bytes]:
    """Return the source files that are stored at `path`. The first call stores those of the installed sealtune.

    Claims and registered versions refer to a model by its digest, so an upgrade must not change the model's code.
    """
    if path.exists():
        sources = json.loads(path.read_bytes())
    else:
        sources = _read_installed_sources()
        with suppress(OSError):  # a read-only workspace can predict, but cannot test or promote
            write_atomic(path, json.dumps(sources).encode())
    return {name: source.encode() for name, source in sources.items()}


def _read_installed_sources() -> dict[str, str]:
    paths = [*sorted(Path(inference.__file__).parent.glob("*.py")), Path(__file__).with_name(ENTRY_FILE)]
    return {path.name: path.read_text(encoding="utf-8") for path in paths}
