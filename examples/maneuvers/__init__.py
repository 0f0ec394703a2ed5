"""Satellite maneuver detection: trained on synthetic maneuvers, tested once on real ones."""
