"""Promotion, rollback and lookup of registered models."""
