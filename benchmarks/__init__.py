"""Accuracy by each benchmark's own protocol, speed, and the peers to compare with."""
