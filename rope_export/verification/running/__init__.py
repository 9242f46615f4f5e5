"""Runs scenarios, and records each as a case of the report."""
