"""What torch's autograd sees of a call. Only `node` imports torch, once the program has."""
