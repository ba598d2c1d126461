"""Compiling once and calling fast: the disk cache, fingerprints of source, and replay."""
