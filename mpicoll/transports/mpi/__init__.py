"""The transport for groups that span nodes, and the fallback of all others."""
