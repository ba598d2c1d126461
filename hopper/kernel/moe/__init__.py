"""The mixture-of-experts layer on Hopper: a sort, two grouped GEMMs and a combine."""
