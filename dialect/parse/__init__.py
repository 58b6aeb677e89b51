"""Reads IR from text and bytecode."""
