"""The supervised loops. Each has a `run_step()` that returns the delay until its next step."""
