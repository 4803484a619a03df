"""A Flower app over scikit-learn's digits."""
