"""Probabilistic PCA of data with a tenth of its cells missing, beside statsmodels' EM filling."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

import xpca

from ..contenders import XPCA, fitted_by_xpca
from ..measure import Comparison, Entry, measure
from ..settings import Settings
from ..workloads import synthetic

STATSMODELS = "statsmodels, fill-em"


def run(settings: Settings) -> Iterator[Comparison]:
    if not settings.wants("ppca"):
        return
    whole = synthetic(100_000, 100, 10, settings)
    is_missing = np.random.default_rng(0).random(whole.x.shape) < 0.1
    x = np.where(is_missing, np.nan, whole.x.astype(np.float64))  # statsmodels has no float32

    def ours() -> Entry:
        return fitted_by_xpca(lambda: xpca.fit(x, whole.k, missing="ppca"))

    def theirs() -> Entry:
        from statsmodels.multivariate.pca import PCA

        def fit() -> np.ndarray:
            # "eig" is its faster method on tall data.
            peer = PCA(x, whole.k, standardize=False, method="eig", missing="fill-em")
            return peer.eigenvals[: whole.k] / (len(x) - 1)

        return Entry(fit, describe=lambda _: "method=eig")

    entries = {XPCA: ours} | ({STATSMODELS: theirs} if "others" in settings.peers else {})
    results = [measure(*entry, whole.expected, settings) for entry in entries.items()]
    remark = "The error is against the data before its cells were removed, so it cannot be zero."
    yield Comparison("ppca", f"10% missing, {whole.title}", results, STATSMODELS, x.nbytes, remark)
