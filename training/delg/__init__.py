"""DELG: Cao, Araujo and Sim, "Unifying deep local and global features for image search", 2020."""
