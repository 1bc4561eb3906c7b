"""The second stage of a recommender, which training and serving share."""
