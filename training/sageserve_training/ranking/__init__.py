"""Fitting and scoring a recommender's second stage."""
