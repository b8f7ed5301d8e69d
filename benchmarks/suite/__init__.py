"""Every feature, timed against a baseline. Run it with `python -m benchmarks.suite`."""
