"""The clock, file locks and other primitives of the process."""
