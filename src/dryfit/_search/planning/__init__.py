"""Finding the best way to run a job."""
