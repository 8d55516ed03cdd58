"""`dryfit run`: a dry run of the user's own script."""
