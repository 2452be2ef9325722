"""One adapter per runtime, behind the protocol in `base`.

A worker loads these, so they import only the standard library, numpy and their runtime, and work on Python 3.9.
"""
