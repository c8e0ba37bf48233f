"""What the package does for optimizers: torch's fused kernels by default, and float32 sums for 16-bit parameters."""
