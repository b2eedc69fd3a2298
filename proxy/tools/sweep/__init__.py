"""`sweep` measures variants of one model's command, and ranks them.

An *axis* is one thing to vary: a flag, a variable or the group. It has several *choices*, and a
*variant* is the model with one choice from each axis. The model as configured is the *baseline*.
A *run* starts one backend for a variant, on cards that the sweep holds, and has it answer the
*workload* several times. Each reply is a *sample*. A *result* is a variant with all of its runs.

axes      reads what is to be varied, and checks it against the model and its binary
variants  builds each variant's configuration and command
workload  the requests that are timed
cards     holds a run's cards, through the proxy if one is running
measure   carries out one run
ranking   scores the results, decides which run is next, and tells a lead from noise
resume    keeps the finished runs on disk, so that an interrupted sweep goes on
keys      the hashes by which a sweep and its variants are found again
report    shows progress, and writes the table, the CSV and the plot
winner    says how to try and adopt the best variant
session   drives one sweep from its first run to its report
"""
