"""Proposing programs, measuring them within a budget, and keeping the best."""
