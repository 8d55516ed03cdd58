"""Cuts, stages and schedules of pipeline parallelism."""
