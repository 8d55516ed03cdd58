"""Pure functions of a trace: counts, memory and time."""
