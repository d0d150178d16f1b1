"""The benchmarks behind `ragtile bench`. docs/performance.md has the method.

Each package imports only those before it: `harness`, `problems`, `peers`, `suites`.
"""
