"""The parts of paged attention that use no tensor cores: lengths, masks, schedulers, the merge."""
