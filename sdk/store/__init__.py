"""Where images, features and metadata are kept: one set of tables, in SQLite or PostgreSQL."""
