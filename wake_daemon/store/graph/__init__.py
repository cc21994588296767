"""The graph, in Neo's schema. Each function runs within the caller's transaction."""
