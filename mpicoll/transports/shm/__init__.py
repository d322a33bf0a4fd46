"""The transport for host arrays in a group on one node."""
