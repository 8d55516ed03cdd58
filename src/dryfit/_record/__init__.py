"""What every other package reads and writes: workloads, traces, results and errors."""
