"""From images to features: the extractor, its cache, and checks on embedded images."""
