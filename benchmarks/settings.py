"""What the command line chose."""

from __future__ import annotations

from dataclasses import dataclass

PEERS = ("sklearn", "sklearn-tuned", "intelex", "lowrank", "lowrank-tuned", "floors", "others")


@dataclass(frozen=True)
class Settings:
    only: tuple[str, ...] = ()
    peers: tuple[str, ...] = PEERS
    size: float = 1.0
    device: str = "cpu"
    budget: float = 1.5  # seconds of repeats for one contender
    cap: float = 10.0  # seconds for one search, or for one call of a slow GPU peer

    def wants(self, workload: str) -> bool:
        return not self.only or any(part in workload for part in self.only)

    def shape(self, n: int, d: int) -> tuple[int, int]:
        """The long side shrinks by `size` and the short one by its root, and stays the shorter."""
        if self.size == 1:
            return n, d
        short = max(min(n, d, 16), int(min(n, d) * self.size**0.5))
        long = max(2 * short, int(max(n, d) * self.size))
        return (long, short) if n >= d else (short, long)

    def components(self, k: float) -> float:
        return k if isinstance(k, float) else max(2, int(k * self.size**0.5))
