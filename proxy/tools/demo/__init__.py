"""What `llama-dealer demo` needs in order to serve on a machine with nothing set up.

`fetch` gets a llama-server and a model, once, and keeps them in the cache folder. `smol` converts
that model, SmolLM2, to GGUF. `layout` is the configuration that serves it under three names.

Only a first run needs the packages of the `demo` extra, so they are imported where they are used.
"""
