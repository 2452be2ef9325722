"""Classifiers: top-k lists, paired statistics and distances."""
