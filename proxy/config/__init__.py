"""The configuration file, read and checked without looking at the machine.

A file passes through these modules in order:

- `document` reads the YAML into plain data, expands ${VAR}, and remembers each key's line.
- `schema` defines every key. Add a new key there; `json_schema` derives the editors' schema.
- `load` lays the DEALER_* variables over the data, validates it into a `Config`, and reports a
  mistake with its file, line and likely fix.

Commands stay text in a `Config`. The catalog splits them into words with `shell`, and masks their
keys and tokens with `secrets`. A *fragment* is a named piece of text that commands share.
`values` parses durations, lists and addresses for commands that must start without pydantic.

Nothing here reads os.environ: the caller passes the environment in.
"""
