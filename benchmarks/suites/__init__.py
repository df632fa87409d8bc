"""One module a suite. Each has `run(settings)`, which yields a `Comparison` for each workload."""
