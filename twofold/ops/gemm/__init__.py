"""The GEMM ops' front end: from a user's tensors to a kernel's `Problem` and `Operands`."""
