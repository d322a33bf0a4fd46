"""The ways that ranks meet and move data."""
