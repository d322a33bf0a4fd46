"""Explaining a mismatch or a timeout, breaking a group, and electing its survivors."""
