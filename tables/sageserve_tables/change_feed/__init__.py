"""Parsing a change log in JSON Lines, in which each line upserts or removes one node or one edge."""
