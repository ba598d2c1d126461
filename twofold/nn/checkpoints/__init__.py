"""Reading published FP8 checkpoints. Only this package needs transformers and safetensors."""
