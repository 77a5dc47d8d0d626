"""Checks, submits and follows a job on Dataflow."""
