"""Device-side helpers that any kernel may use."""
