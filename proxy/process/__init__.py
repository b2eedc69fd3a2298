"""Starts commands, and makes sure that they end with everything that they started.

A `Process` is one command. Its *members* are all the processes that came from it: those in its
session, and those that left the session but still carry its *mark* in their environment. The
`Supervisor` reports each command to the *guardian*, a small program that kills the members if the
proxy itself is killed. `CardLocks` keep other proxies and sweeps of the same user off a card.
"""
