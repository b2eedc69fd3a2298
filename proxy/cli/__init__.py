"""The commands. Each is a module, or a class in one, with `add_arguments(parser)` and `run(args)`.

`main` lists them, and imports only the one that is run. This is the only package that reads
os.environ.

`status`, `requests`, `logs` and `control` talk to a running proxy through its /api routes. They
find it with `connect`, and print with `terminal` and `tables`. So that they start fast, they import
neither pydantic nor aiohttp.
"""
