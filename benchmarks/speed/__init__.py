"""Latency, throughput and memory: what `embedx bench` runs."""
