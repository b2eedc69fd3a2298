"""`import` converts the configuration of llama-swap, or a preset file of llama.cpp's router.

An imported model runs as it ran before, or a *note* says what will differ. A reader turns the
file into a *draft*: our configuration as plain data, with its notes. No command in the file is
carried out and no host in it is contacted; a llama-server is only asked for its flags and cards.

convert      picks the reader, checks the draft as `check` would, and keeps the old behaviour
draft        the draft, and how it is written out
preset       the reader for presets
llama_swap   the reader for llama-swap, with swap_file (its keys) and swap_macros (its commands)
"""
