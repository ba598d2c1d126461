"""The GEMMs of a gated MLP that trains, with the gate and the casts in their epilogues."""
