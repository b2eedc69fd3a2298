"""Checks the machine and the configuration without loading a model."""
