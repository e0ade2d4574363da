"""`selfjig label`: the labeling loop as a local web app."""
