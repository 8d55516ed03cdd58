"""The `validate` command sets predictions beside real runs on this machine."""
