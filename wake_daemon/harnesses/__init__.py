"""One module or package per harness, and what they share. `base.Harness` is the protocol."""
