"""Fits the time model's constants to public measurements, and tests it on those that were left out."""
