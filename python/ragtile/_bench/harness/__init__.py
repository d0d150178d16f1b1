"""Checks, times and reports candidates, whatever their problem."""
