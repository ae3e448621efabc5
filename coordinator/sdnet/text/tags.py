from sdnet.text.syntax import without_other_tags as without_other_tags  # noqa: F401 MOVED
