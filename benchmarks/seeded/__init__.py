"""Real architectures with seeded weights, for the benchmarks and the tests."""
