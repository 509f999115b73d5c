"""The pages and charts, mounted by the API."""
