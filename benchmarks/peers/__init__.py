"""The programs that the benchmarks run beside the daemon."""
