"""The parts of reading a prompt that all families share: its syntax, the files that it names, and the tokenizers."""

from sdnet.text.files import find_lora, named_files
from sdnet.text.syntax import LoraTag, PromptError, extract_loras
from sdnet.text.tokenizer import tokenize

__all__ = ["LoraTag", "PromptError", "extract_loras", "find_lora", "named_files", "tokenize"]
