"""The `plan` command finds the best way to run a job."""
