"""Conversion of stored data from earlier formats to the current one. No other package tests a format version.

A store reads its files into plain JSON values and arrays, passes them through this package, and then deserializes them.
A run that was loaded and saved again is labeled with a later format but may still lack parts of it. Such parts
are therefore recognized by their absence, not by the version.
"""
