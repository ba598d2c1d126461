"""The GEMM of packed weights, on the engine in ../gemm: its heuristic and its entry point."""
