"""Clips: from an open file to the frames that a model is shown.

    kind.py ──> process.py ══ socket ══> packets.py ──> timeline.py
                                         decoding.py

Only the two modules to the right of the socket import PyAV, in a process that can be ended.
"""
