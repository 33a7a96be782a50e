"""Float64 references, checks and timers, for the command line, the tests and the benchmarks."""
