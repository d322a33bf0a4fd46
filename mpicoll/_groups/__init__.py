"""Making groups, naming them, ending them, and the wrappers around them."""
