"""The benchmark: `python -m bench`. docs/performance.md has its method and its latest figures.

A *contender* is a program under test: llama-dealer, a peer, or a backend with no proxy in front.
A *row* is one workload, played against every contender that can run it. It yields *lines*, each
with a figure for each contender and perhaps a *target* for ours. A *stand-in* is a backend that
takes set times and next to no CPU; it replaces llama-server where only waiting matters.

    rows/       one module for each row, with its method at the top
    run         repeats a measurement, over contenders, and survives their failures
    contenders  configures and starts each program
    bare_relay  is a contender: aiohttp with no logic of ours
    models      describes a workload's models once, for all contenders
    processes   starts, watches and stops processes
    client      sends requests and times them
    bodies      makes request bodies
    workload    plays clients' scripts
    results     judges targets and writes the table
    day         replays working days through the scheduler alone
"""
