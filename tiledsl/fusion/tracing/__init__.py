"""Running a formula's function on symbolic arrays, to get its graph."""
