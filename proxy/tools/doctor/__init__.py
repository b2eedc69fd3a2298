"""Checks the machine and the configuration without loading a model.

A *check* is one kind of problem, under the name that `--ignore` takes. It yields *findings*, each
with a severity, a fix and its *subjects*: the models or cards that it concerns.

- `machine` matches the configuration's cards to hardware. `access` checks who can open and who
  holds them, and `pcie` checks the bus.
- `commands` checks each deployment's files and flags, with answers from `binaries`.
- `memory` holds llama.cpp's own measurement of a deployment against its cards.
- `report` runs every check, and prints the result.
"""
