"""What the names of tables and columns suggest."""

import re
from collections.abc import Collection
from dataclasses import replace

from sageserve_tables.readers import cells, headers
from sageserve_tables.readers.headers import Header
from sageserve_tables.readers.profiles import Profile
from sageserve_tables.readers.relation_table import infer_kind_name

_STOP_WORDS = {"nodes", "node", "edges", "edge", "data", "dataset", "metadata", "table", "latest", "all"}
_FOLDED_ID = re.compile(r"([a-z]{3,})id(?<!paid)(?<!valid)")
# The second alternative is for names that have lost their word breaks, as `stockcode` has.
_KEY_NAME = re.compile(
    r"(.+)_(?:id|key|code|no|nr|num|number|ref|uuid|guid|fk)|([a-z]{4,})(?:id(?<!paid)(?<!valid)|key|code|no)|(sku|uuid)"
)
_MEASURE_WORD = re.compile(
    r"year|quarter|month|week|weekday|day|hour|minute|second|age|count|num|n|qty|quantity|amount|total|sum|price|cost|"
    r"score|point|rank|rating|position|level|size|length|weight|height|duration|percent|pct|rate|vote|unit|time|delay"
)
_SELF_REFERENCE = re.compile(r"parent|manager|supervisor|boss|reports_?to|referr|previous|prev_|reply|original")


def split_table_words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_][^\W_]*", name.lower())


def infer_table_name(name: str) -> str:
    return "_".join(word for word in split_table_words(name) if word not in _STOP_WORDS)


def singularize(name: str) -> str:
    if name.endswith(("movies", "cookies", "series", "species")):
        return name.removesuffix("s") if name.endswith(("movies", "cookies")) else name
    return re.sub(r"(?<=ss)es$|(?<=[xh])es$|(?<![su])s$", "", re.sub(r"ies$", "y", name))


def split_column_words(header: Header) -> list[str]:
    """`InvoiceDate`, `invoice_date` and `Invoice Date` all give "invoice" and "date"."""
    name = header.raw_name if header.raw_name.lower() == header.name else header.name
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", " ", name).lower())


def fold_name(header: Header) -> str:
    return "".join(split_column_words(header))


def is_key_name(header: Header) -> bool:
    return header.is_id or bool(_KEY_NAME.fullmatch("_".join(split_column_words(header))))


def is_code_name(header: Header) -> bool:
    """Whether it is a key's name that cannot also be that of a count, as `order_number` can."""
    return is_key_name(header) and not fold_name(header).endswith(("no", "nr", "num", "number"))


def is_generic_id(header: Header) -> bool:
    return header.key in headers.IDS


def is_measure_name(header: Header) -> bool:
    words = map(singularize, split_column_words(header))
    return not is_key_name(header) and any(map(_MEASURE_WORD.fullmatch, words))


def is_self_reference_name(header: Header) -> bool:
    return bool(_SELF_REFERENCE.search("_".join(split_column_words(header))))


def infer_target_name(header: Header) -> str:
    """Return `user` for the columns `userId`, `user_key` and `user`."""
    if not header.is_id and (match := _KEY_NAME.fullmatch("_".join(split_column_words(header)))):
        return match[1] or match[2] or match[3]
    return infer_kind_name(header)


def is_named_after(header: Header, kind: str) -> bool:
    """Whether the column is named after `kind`, as `user_id` and `buyer_user_id` are after `user`."""
    target = infer_target_name(header)
    return bool(kind) and (target.replace("_", "") == kind.replace("_", "") or target.endswith(f"_{kind}"))


def normalize_folded_ids(profiles: list[Profile], kinds: Collection[str]) -> list[Profile]:
    """Rename `userid` and `USERID`, which databases make of `userId`, to `user_id`.

    To exclude words such as `liquid`, the stem must name a table, or the table must have another such column.
    """
    stems = {
        profile: match[1]
        for profile in profiles
        if (match := _FOLDED_ID.fullmatch(profile.header.name)) and _is_possible_folded_id(profile)
    }
    ids = {profile: stem for profile, stem in stems.items() if stem in kinds or len(stems) > 1}
    return [
        replace(profile, header=profile.header._replace(name=f"{ids[profile]}_id")) if profile in ids else profile
        for profile in profiles
    ]


def _is_possible_folded_id(profile: Profile) -> bool:
    if profile.header.is_id or cells.is_list(profile.non_blank) or profile.type == "flag":
        return False
    return profile.compute_match_share(r"^[01]$") < 1 and not profile.compute_match_share(r"[.,]\d*[1-9]")
