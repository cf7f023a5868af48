"""Run `python -m benchmarks`. docs/performance.md has the method and the current figures."""
