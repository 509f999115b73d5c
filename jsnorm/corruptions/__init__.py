"""The common corruptions of Hendrycks and Dietterich, seeded and for images of any size."""
