"""Read the published layouts of point-cloud datasets, and users' own."""
