"""Figures printed by R, MATLAB and SAS, from `../shared/reference` beside the checkout."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

from .backends import host

FOLDER = Path(__file__).resolve().parents[2] / "shared" / "reference"


def load(name):
    """The float64 data, NaN where a cell is empty, and {case name: {figure name: entry}}."""
    if not FOLDER.is_dir():
        pytest.skip("needs ../shared/reference")
    description = json.loads((FOLDER / f"{name}.json").read_text())
    with (FOLDER / description["file"]).open(newline="") as file:
        columns = description["feature_columns"]
        x = np.array([[float(row[c] or "nan") for c in columns] for row in csv.DictReader(file)])
    return x, {case["name"]: case["published"] for case in description["cases"]}


def assert_printed(values, entry, atol=None):
    """`values` round to the printed digits, or lie within `atol`, up to arbitrary column signs."""
    expected = np.array(entry["values"])
    values = np.atleast_1d(host(values)).astype(float)
    assert values.shape == expected.shape
    if entry.get("column_signs") == "arbitrary":
        values = values * np.sign(np.sum(values * expected, axis=0))
    limit = 0.5001 * 10.0 ** -np.array(entry["decimals"]) if atol is None else atol
    np.testing.assert_array_less(np.abs(values - expected), np.broadcast_to(limit, expected.shape))
