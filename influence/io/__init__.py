"""Readers of input tables, parsers of ids, numbers and times, and atomic writers of files and directories."""
