"""xpca beside its peers: time, error and memory together. Run `python -m benchmarks --help`."""
