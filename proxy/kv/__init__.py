"""A disk tier below llama-server's own KV cache, so that no token is prefilled twice.

A *turn* is one generating request. Its `Prompt` is a chain of hashes, whose *head* is the tools
and the system prompt. `Contents` describes a conversation's KV cache by its last prompt, and
estimates how much of it a new prompt can reuse. Such contents may be in three places:

- a *slot* of a backend;
- llama-server's RAM cache, where a conversation is *parked* when it leaves a slot;
- a *snapshot*: a slot saved to disk, in the `Store`.

An *attempt* is a turn on one backend. Before it is sent, the backend's `SlotKeeper` *prepares* a
slot: it picks one, saves what that *displaces* if `Costs` says that it pays, and restores a
snapshot if the backend holds nothing better. A parked conversation is *recalled* into a slot by a
request that continues it. A save is the *last chance* if the conversation would be lost without it.

`Transfers` does the saving and restoring. It trusts a snapshot only under the same `Identity`, with
its checksum intact, and after the *prediction check*: a backend of the same setup has restored a
short *reference* snapshot, and predicted the same next token. The store *seals* each new snapshot:
it trims the file, and writes its checksum and manifest.

Sliding-window, hybrid and recurrent models can rewind only to a *checkpoint*, which the server
makes near the end of each prompt and saves with the slot.

The rest of the proxy imports only `manager`.
"""
