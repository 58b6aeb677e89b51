"""Ops over weights that are stored as blocks of small integers."""
