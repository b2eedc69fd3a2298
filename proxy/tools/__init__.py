"""The commands that are not the proxy itself. The proxy imports nothing from here.

- `check` validates a configuration, and `doctor` looks for faults in it and in the machine.
- `sweep` measures a model's *variants*, the combinations of some flags, to find the fastest.
- `importers` convert other programs' configurations, and `clients` prints a client's set-up.
- `demo` fetches llama-server and small models, for a first try without a GPU.
"""
