"""The last pass: the barriers, proxy fences and wait-group counts that a schedule leaves unsaid."""
