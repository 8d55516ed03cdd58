"""The trace and the program, with what is known about each operator."""
