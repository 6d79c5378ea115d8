"""Recognise, load and export weight files."""
