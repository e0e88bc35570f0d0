"""The grouped matmul and its two gradients."""
