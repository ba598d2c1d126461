"""Reading and writing FP8 checkpoints. Only this package needs transformers and safetensors."""
