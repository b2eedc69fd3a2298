"""The HTTP interface.

`application` lists every `Route`, and `access` checks who may use it. For a request to a model,
`routing` works out the *call*: which model it is for, and what the backend is to get. The `Relay`
then runs one *exchange* for it, which waits for a lease, sends the call, and passes the answer on
through a `Reply`, the only thing that writes to the client. Once a reply's status line has gone
out it is *committed*, and `compat` knows how each client can still be told of a failure.

The other modules are groups of routes: `inference`, `models` (llama.cpp's router dialect),
`status`, `actions` and the holds (under /api), and the two pages.
"""
