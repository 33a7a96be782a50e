"""Gradient sums: their record, their memory, and the calls that add to them."""
