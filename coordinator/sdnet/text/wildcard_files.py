from sdnet.text.wildcards import WildcardFolder as WildcardFolder
