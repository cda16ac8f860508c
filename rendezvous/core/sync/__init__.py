"""Barriers and collectives."""
