"""Measures what docs/performance.md states. Run `python -m benchmarks`."""
