"""The commands that are not the proxy itself."""
