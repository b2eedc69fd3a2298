"""What the proxy tells of its work: metrics, history and logs. Nothing here makes a decision.

An *observer* (records.Observer) is told of each request that ends and of each step in a backend's
life, on the event loop. No observer is given the text of a prompt or a reply.

    metrics        an observer with the counters and histograms; renders a scrape
    collectors     the metrics that are read from the present state at each scrape
    history        an observer that keeps recent requests and *spans*: who owned which cards when
    history_db     stores those across restarts, on a thread of its own
    history_file   the SQLite file under that: format, bounds and queries
    logs           an observer that writes the log, and the places where log lines go

A new metric goes into `metrics` if it counts events, and into `collectors` if it shows a state.
"""
