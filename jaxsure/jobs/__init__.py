"""File-to-file runs, with journals for resuming and typed reports."""
