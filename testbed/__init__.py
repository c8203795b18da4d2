"""What tests and benchmarks share: workers, sources and models to run them on."""
