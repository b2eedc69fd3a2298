"""Starts commands, and ends them with everything that they started."""
