"""Element types, buffers, tensors and containers: what an array is, whichever library made it."""
