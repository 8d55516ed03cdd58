"""Selective recomputation, as each trainer means it."""
