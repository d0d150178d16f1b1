"""The benchmarks behind `ragtile bench`. docs/performance.md has the method."""
