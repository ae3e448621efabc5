from sdnet.text.wildcards import WildcardFolder as WildcardFolder  # noqa: F401 MOVED
