"""The labeling loop: suggestions, the report, output files and sorting."""
