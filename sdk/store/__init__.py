"""Stores: where images, features and metadata are kept, behind one protocol."""
