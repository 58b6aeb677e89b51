"""Decides where each op runs, and which copies that takes."""
