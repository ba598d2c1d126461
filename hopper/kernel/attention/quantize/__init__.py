"""The quantising kernel, which writes the tiles that the dense attention kernel loads."""
