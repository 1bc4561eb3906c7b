"""Parsers of table files, array files and their cells."""
