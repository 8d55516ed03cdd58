"""Reads users' tables, logs and JSON. All tolerance of titles, fences, totals and number formats lives here."""
