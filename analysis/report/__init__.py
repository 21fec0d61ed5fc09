"""A run as one HTML page that needs no network.

All that comes from the run is one JSON value, which the page's scripts only ever show as text. Each part is read as a
stream and has a limit, so neither the page nor the memory used grows with the run; a part that is cut says so.
"""

from __future__ import annotations

import base64
import hashlib
import json
import os
import time
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from offbeat.analysis.report.curves import read_curves
from offbeat.analysis.report.episodes import read_episodes
from offbeat.analysis.report.sampling import shorten
from offbeat.analysis.report.timeline import read_timeline
from offbeat.analysis.report.tokens import find_decoders
from offbeat.errors import OffbeatError, explain_os_errors
from offbeat.orchestrator.run_folder import RunFolder
from offbeat.storage.files import write_once
from offbeat.storage.paths import POLICY

_SIGNATURE = b"<!doctype html>\n<!-- offbeat report -->\n"  # how page.html begins
_SCRIPTS = ("page.js", "curves.js", "timeline.js", "episodes.js")
_RECIPE_CHARACTERS = 50_000


def write_report(
    run: str | os.PathLike[str], out: str | os.PathLike[str] | None = None, model: str | None = None
) -> Path:
    """Write the report of a finished or running run, by default to `run/report.html`. Returns the file.

    `model` is the run's source model, if it has moved. It is needed for its tokenizer. The folder of one of a run's
    policies gives a report of that one.
    """
    with explain_os_errors():
        folder = RunFolder.open(run)
        path = Path(os.path.realpath(Path(out).expanduser() if out else folder.root / "report.html"))
        _holds_report(path, folder)  # refuse before the work
        page = _page(_content(folder, model))
        write_once(path, page.encode(), replace=_holds_report(path, folder))
        return path


def _holds_report(path: Path, folder: RunFolder) -> bool:
    """Whether an earlier report is there. Raises if anything else is, or will be."""
    if any(path.is_relative_to(own.resolve()) for own in vars(folder).values() if own != folder.root):
        raise OffbeatError(f"{path} is among the run's own files. Give another file with --out.")
    if not path.exists():
        return False
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_SIGNATURE)) == _SIGNATURE:
                return True
    raise OffbeatError(f"{path} exists and is not an Offbeat report. Give another file with --out.")


def _content(folder: RunFolder, model: str | None) -> dict[str, Any]:
    run, shown = RunFolder(folder.eval.parent), folder.trained()
    if own := (folder.read_identity() or {}).get("policy"):
        shown = {own["name"]: folder}
    elif model and POLICY not in shown:
        raise OffbeatError(f"--model is for one policy. Give its folder in {folder.policies}.")
    return {
        "name": run.root.resolve().name,
        "written": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        "policies": [_policy(name, each) for name, each in shown.items()],
        "recipe": None if run.root in (each.root for each in shown.values()) else _recipe(run),
        "episodes": read_episodes(run, shown, find_decoders(run, shown, model)),
        "timeline": read_timeline(run),
    }


def _policy(name: str, folder: RunFolder) -> dict[str, Any]:
    recipe = folder.read_recipe()
    return {
        "name": None if name == POLICY else name,
        "model": recipe.model.name,
        "algorithm": recipe.algorithm.name,
        "recipe": _recipe(folder),
        "curves": read_curves(folder, name, recipe.algorithm.max_staleness),
    }


def _recipe(folder: RunFolder) -> str:
    return shorten(folder.recipe.read_text(errors="replace"), _RECIPE_CHARACTERS)


def _page(content: dict[str, Any]) -> str:
    def asset(name: str) -> str:
        return files(__name__).joinpath(name).read_text(encoding="utf-8")

    def digest(text: str) -> str:
        return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()

    style, script = asset("page.css"), "\n".join(map(asset, _SCRIPTS))
    # With no `<` in it, nothing in the data can end its element.
    data = json.dumps(content, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return Template(asset("page.html")).substitute(
        style=style, style_digest=digest(style), script=script, script_digest=digest(script), data=data
    )
