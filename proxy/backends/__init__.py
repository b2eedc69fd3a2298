"""Carries out the scheduler's commands with real processes, sockets and clocks."""
