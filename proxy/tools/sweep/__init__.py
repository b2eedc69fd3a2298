"""Measures variants of one model's command, and ranks them."""
