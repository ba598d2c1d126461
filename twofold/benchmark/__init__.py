"""The benchmarks of `twofold bench`: our GEMMs and layers beside their peers. See sets.py."""
