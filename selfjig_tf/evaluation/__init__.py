"""Episodes, protocols and the studies of the paper."""
