"""The configuration resolved against this machine: each model's cards, commands and names.

A `Catalog` is immutable, and a reload replaces it whole. It holds:

- a `Model` for each entry of the configuration. A *remote* model has only a url;
- each model's `Deployment`s: its final command on one *group* of cards, best first. The cards that
  a deployment takes are its *claim*;
- a `Target` for each name that clients may ask for: a model, and the request parameters and
  priority that the name brings. A pool's name has several.

`build` makes the catalog. It asks `inventory` what the binaries say of their cards and flags,
`deployments` for each model's commands, and `trials` for flags that the user is trying out.
`folders` finds the models that have no entry. `watcher` builds it again when a file changes.

The other modules read a catalog: `specs` for the scheduler, `metadata` for the model list, and
`preflight` and `files` to tell whether a load can work.

A *measured* model has `groups: auto` or `vram: auto`. `sizing` works out its *fit*: how many cards
it needs and how much of each. `memory` remembers the measurements that this rests on.
"""
