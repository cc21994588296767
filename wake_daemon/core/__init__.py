"""Pure domain logic: no file, socket or clock access."""
