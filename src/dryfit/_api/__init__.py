"""The public functions. Each resolves a workload, gets its trace and calls the estimators."""
