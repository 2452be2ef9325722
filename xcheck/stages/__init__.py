"""One file per model transformation, behind the protocol in `base`.

A worker loads these, so they import only the standard library, numpy and their toolchain, and work on Python 3.9.
"""
