"""Results as text, Markdown and JSON."""

from __future__ import annotations

import json
import os
import platform
import re
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from threadpoolctl import threadpool_info

from .measure import Comparison, Result
from .settings import Settings

_HEADER = ("contender", "time", "error", "memory", "speed", "note")
_PACKAGES = (
    "numpy", "scipy", "torch", "scikit-learn", "scikit-learn-intelex", "dask", "dask-ml",
    "statsmodels", "cupy-cuda12x", "cupy-cuda13x", "cuml-cu12", "cuml-cu13",
)  # fmt: skip


def duration(seconds: float) -> str:
    for unit, size in (("µs", 1e-6), ("ms", 1e-3)):
        if seconds < 999 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:.3g} s"


def _memory(result: Result, input_bytes: int | None) -> str:
    if result.memory is None:
        return ""
    share = f" ({result.memory / input_bytes:.0%})" if (input_bytes or 0) > 1e6 else ""
    return f"{result.memory / 1e6:,.0f} MB{share}"


def _cells(result: Result, comparison: Comparison) -> tuple[str, ...]:
    return (
        result.contender,
        "" if result.seconds is None else duration(result.seconds),
        "" if result.error is None else f"{result.error:.0e}".replace("e-0", "e-"),
        _memory(result, comparison.input_bytes),
        "" if result.ratio is None else f"{result.ratio:.{2 if result.ratio < 10 else 0}f}×",
        result.note,
    )


def text(comparison: Comparison) -> str:
    rows = [_HEADER, *(_cells(result, comparison) for result in comparison.results)]
    lines = [f"  {a:<28}{b:>9}{c:>7}{d:>18}{e:>8}  {f}".rstrip() for a, b, c, d, e, f in rows]
    remark = [f"  {comparison.remark}"] if comparison.remark else []
    return "\n".join([f"{comparison.workload}: {comparison.title}", *lines, *remark, ""])


def _table(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    return "".join(f"| {' | '.join(c.replace('|', '/') for c in line)} |\n" for line in lines)


def markdown(comparisons: list[Comparison]) -> str:
    """An overview with a row for each workload, then every figure."""
    timed = [[r for r in c.results if r.seconds] for c in comparisons]
    names = tuple(dict.fromkeys(r.contender for results in timed for r in results))
    overview, details = [], []
    for comparison in comparisons:
        rows = {result.contender: _cells(result, comparison) for result in comparison.results}
        brief = {name: ", ".join(filter(None, (c[1], c[2], c[4]))) for name, c in rows.items()}
        overview.append((comparison.title, *(brief.get(name) or "–" for name in names)))
        details += [(comparison.title * (i == 0), *row) for i, row in enumerate(rows.values())]
    remarks = "".join(f"- {c.title}: {c.remark}\n" for c in comparisons if c.remark)
    parts = [_table(("workload", *names), overview), _table(("workload", *_HEADER), details)]
    return "\n".join([*parts, remarks]).rstrip() + "\n"


def machine(settings: Settings) -> dict[str, object]:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = {package.name.lower(): package.version for package in metadata.distributions()}
    facts = {
        "processor": model[1] if model else platform.machine(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "openblas kernels": next(
            (p["architecture"] for p in threadpool_info() if p["internal_api"] == "openblas"), None
        ),
        **{name: versions[name] for name in _PACKAGES if name in versions},
    }
    if settings.device.startswith("cuda"):
        import torch

        facts["gpu"] = torch.cuda.get_device_name(settings.device)
    return facts


def write(
    stem: Path, comparisons: list[Comparison], settings: Settings, facts: dict[str, object]
) -> None:
    record = {
        "machine": facts,
        "settings": asdict(settings),
        "workloads": [asdict(comparison) for comparison in comparisons],
    }
    stem.with_suffix(".json").write_text(json.dumps(record, indent=1) + "\n")
    stem.with_suffix(".md").write_text(markdown(comparisons), encoding="utf-8")
