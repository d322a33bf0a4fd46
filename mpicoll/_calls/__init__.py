"""Python's part of a call: adapting its arguments, refusing them, explaining, and GPU launches."""
