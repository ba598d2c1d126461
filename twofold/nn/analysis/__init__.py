"""What a module's own code does, found without changing the module."""
