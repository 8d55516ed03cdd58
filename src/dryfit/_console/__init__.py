"""Flags, progress and exit statuses that every command shares."""
