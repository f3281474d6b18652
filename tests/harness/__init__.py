"""Real regions, brokers and clients on loopback, for the tests and the benchmarks."""
