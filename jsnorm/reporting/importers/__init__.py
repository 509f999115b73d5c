"""Read results in the forms in which people and tools save them."""
