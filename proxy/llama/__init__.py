"""What the proxy knows about llama-server. Support for a new llama.cpp flag starts and ends here.

Reading a command, without running anything:

- `flags` has the table of the few flags that the proxy must understand. Its `CommandLine` reads
  and edits a command as llama.cpp would see it: config.ini files, then variables, then flags.
  A command is a *launcher* (the program, and whatever runs it) followed by *arguments*.
- `settings` works out what those flags amount to: slots, context per slot, the main card.
- `devices` names cards, and translates between the numberings that visibility *masks* make.
- `claims` finds a command's *claim*, the cards that it takes, or rewrites it to fit a group.

Asking a program or a file:

- `binary` runs a program with --help or --list-devices, and `help` parses the first. Builds and
  forks differ, so the proxy asks what a binary can do and never reads its version.
- `files` finds a program and its libraries, and tells when a file has changed.
- `memory` has llama-server measure what a command needs on each device, without loading it.
- `gguf` reads the header of a model file.

The other modules talk to a running server, and read its replies and its log.
"""
