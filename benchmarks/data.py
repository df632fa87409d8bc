"""The data of the workloads. All of it is seeded."""

from __future__ import annotations

import math

import numpy as np
import torch

MOST_RANK = 1500


def synthetic(n: int, d: int, decay: float = 0.5, device: str = "cpu") -> torch.Tensor:
    """Singular values i^-decay up to rank 1,500; means of 0.1 to 1 column deviations."""
    rng = torch.Generator(device).manual_seed(0)
    rank = min(n, d, MOST_RANK)
    deviations = torch.arange(1.0, rank + 1, device=device) ** -decay
    right = _orthonormal(d, rank, rng) * deviations
    x = _orthonormal(n, rank, rng) @ (right.T * math.sqrt(n))
    return x.add_(right.norm(dim=1) * (0.1 + 0.9 * torch.rand(d, generator=rng, device=device)))


def _orthonormal(rows: int, columns: int, rng: torch.Generator) -> torch.Tensor:
    draws = torch.randn(rows, columns, generator=rng, device=rng.device)
    if rows < 2 * columns:
        return torch.linalg.qr(draws)[0]
    return draws @ torch.linalg.inv(torch.linalg.cholesky(draws.T @ draws)).T


def noise(n: int, d: int) -> torch.Tensor:
    """A flat spectrum, on which iteration is slowest."""
    return torch.randn(n, d, generator=torch.Generator().manual_seed(0)) + 0.5


def stack(fits: int, n: int, d: int, device: str = "cpu") -> torch.Tensor:
    return synthetic(fits * n, d, device=device).reshape(fits, n, d)


def embeddings() -> np.ndarray:
    """GPT-2's 50,257×768 token embeddings."""
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    with safe_open(hf_hub_download("openai-community/gpt2", "model.safetensors"), "np") as file:
        return file.get_tensor("wte.weight")


def patches(n: int, side: int) -> np.ndarray:
    """Colour patches from scikit-learn's two sample photos, with values in [0, 1]."""
    from sklearn.datasets import load_sample_images
    from sklearn.feature_extraction.image import extract_patches_2d

    parts = [
        extract_patches_2d(photo, (side, side), max_patches=(n + 1) // 2, random_state=0)
        for photo in load_sample_images().images
    ]
    return np.concatenate(parts)[:n].reshape(n, -1).astype(np.float32) / 255


def log_counts(n: int, d: int, topics: int = 60, draws: int = 300):
    """log(1 + count) of the words of documents that each mix a few topics, as a CSR matrix."""
    from scipy import sparse

    rng = np.random.default_rng(0)
    vocabularies = rng.dirichlet(np.full(d, 0.05), topics)
    counts = rng.multinomial(draws, rng.dirichlet(np.full(topics, 0.1), n))
    rows = [np.repeat(np.arange(n, dtype=np.int32), column) for column in counts.T]
    words = [rng.choice(d, len(r), p=p) for r, p in zip(rows, vocabularies, strict=True)]
    cells = np.concatenate(rows), np.concatenate(words).astype(np.int32)
    return sparse.csr_matrix((np.ones(n * draws, np.float32), cells), shape=(n, d)).log1p()
