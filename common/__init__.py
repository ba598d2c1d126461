"""The host runtime and device code that Hopper and Blackwell share."""
