"""Converts the configurations of llama-swap and of llama.cpp's router into ours."""
