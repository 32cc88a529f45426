"""Plans a decode within a budget, by arithmetic alone."""
