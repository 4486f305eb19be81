"""All that knows how earlier formats differ. Other code sees every store as the newest format.

Each module describes formats that are released, and so must never follow a change to today's code.
"""
