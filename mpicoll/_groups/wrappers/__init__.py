"""Groups made of other groups, and one made of none."""
