"""Carries out the scheduler's commands with real processes, sockets and clocks.

The `Dispatcher` is the only code that talks to the scheduler. A request asks it for a *lease*, the
right to use one *backend*: a running server of one model. A `LocalBackend` is a `Server` process on
cards of its own, with its KV cache; a `RemoteBackend` is only a url. A *hold* is no backend at all:
it keeps cards free for another program.

Whether a backend is alive is decided in one place, its `HealthMonitor`, by one rule: a backend with
*work* must make *progress*. The `CardGate` makes sure that cards are really free, of other programs
and of the last process's memory, before they change hands. The `MemoryTracker` tells the scheduler
how much of a card each measured model needs.
"""
