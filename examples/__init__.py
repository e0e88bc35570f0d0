"""Scripts to read and run. The benchmarks and the tests start their processes with `cluster`."""
