"""The GEMM in bf16, fp16 and fp32, on the driver of the FP8 one."""
