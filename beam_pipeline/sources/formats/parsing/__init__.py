"""Helpers that read text, CSV, JSON and XML files, and check the values in them."""
