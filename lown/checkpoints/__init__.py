"""Finding a checkpoint, and reading its config and safetensors."""
