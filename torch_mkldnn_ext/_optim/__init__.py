"""float32 state for 16-bit parameters."""
