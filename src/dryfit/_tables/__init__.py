"""Readers for tables and logs as people save them."""
