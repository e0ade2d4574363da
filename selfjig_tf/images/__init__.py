"""From image files to pixels: one path for fitting, the export and the client."""
