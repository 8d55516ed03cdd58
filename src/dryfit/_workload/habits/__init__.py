"""A trainer's habits: the finer settings of its loop, in groups. `--habit NAME=VALUE` changes one."""
