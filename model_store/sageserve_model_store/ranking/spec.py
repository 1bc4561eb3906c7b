"""What a recommender's second stage reads."""

from dataclasses import dataclass

# The inputs of its trees, in order. Ages are in half-lives, and a value that does not apply is NaN.
FEATURE_NAMES = (
    *("dot", "cosine", "item_norm", "friends_dot", "recent_items_dot"),
    # Of the cosines between the item and the user's other items, which count by their weights.
    *("max_cosine", "mean_cosine", "cubed_cosine_sum", "cubed_cosine_mean"),
    *("pair_weight", "pair_weight_share", "pair_age", "pair_age_at_last_link"),
    *("item_link_count", "item_age", "item_mean_weight"),
    *("item_short_count", "item_medium_count", "item_long_count", "item_trend"),
    *("user_link_count", "user_age", "user_oldest_age", "user_mean_weight", "user_max_weight", "user_time_count"),
)


@dataclass(frozen=True)
class RankerSpec:
    """Kinds and sides are indices into the model's. The trees, if there are any, are `ModelSpec.trees`."""

    user_kind: int
    user_side: int  # from which a user samples items
    item_kind: int
    item_side: int  # from which an item samples users
    half_life: float  # the shortest, in microseconds, or 0 if the relation has no times
    reads_totals: bool = False  # whether the relation must accumulate repeats
