"""From the profiles of two sides to the causes of their difference."""
