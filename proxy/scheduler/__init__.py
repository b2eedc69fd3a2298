"""Decides who gets the cards and the slots: events and the time go in, commands come out.

Nothing here waits, reads a clock or starts a process. Other packages import only `core`, `events`,
`commands`, `specs` and `view`.

A *backend* is one running server of a model on one *placement* (a group of cards). It owns those
cards from Launch until Stopped. A model's further backends are *replicas*. A *ticket* is a request
in a model's queue. Once granted it is a *lease* on a backend, and takes one of the backend's
*slots* if it generates text.

After an event, the *assignment pass* goes through the waiting models, by priority and then by age.
A model with no usable backend makes a *plan*: a placement, whose present backends are its
*victims*. The plan *reserves* those cards against later models. A victim goes on serving until its
*time slice* is over, or until it is idle and has *lingered* long enough for a follow-up request.
When that is true of all victims they *drain*: they get no new requests, and each is evicted when
its last reply ends.

A *hold* keeps cards free for a sweep or another program. It drains their backends at once.

A *measured* model is *sized* before it gets a plan: its memory needs are brought up to date. An
*opportunistic* model, which is a prefill group, takes only free cards and gives them up at once.

    core        applies each event to the state
    assignment  the pass: plans, holds, evictions and launches
    placement   where a model can go, and what that would evict
    timeslice   when a victim gives way
    slots       which backend serves which ticket
    queue       the order of one model's tickets, their deadline and where their time went
    explain     builds the view, with the reason for each wait
"""
