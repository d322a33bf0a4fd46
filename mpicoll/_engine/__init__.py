"""The native engine, which moves data and waits. docs/architecture.md describes it."""
