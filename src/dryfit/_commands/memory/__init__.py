"""The `memory` command predicts a step's memory, and `record_memory` measures it."""
