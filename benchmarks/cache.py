"""Generated data and references, kept on disk between runs."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import joblib

_VERSION = 1  # raise it when a generator changes


def folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = home / "xpca-benchmarks" / f"v{_VERSION}"
    path.mkdir(parents=True, exist_ok=True)
    return path


def cached(name: str, make: Callable[[], Any]) -> Any:
    path = folder() / f"{name}.joblib"
    if not path.exists():
        unfinished = path.with_suffix(f".{os.getpid()}.part")
        joblib.dump(make(), unfinished)
        unfinished.replace(path)
    return joblib.load(path)
